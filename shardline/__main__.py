from shardline._cli import main

main()
