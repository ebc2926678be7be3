"""--deterministic from the command line to `Info`."""

from support.server import Server, run


def test_the_cpu_back_end_is_deterministic_without_the_flag(server):
    info = server.client.info()
    assert info.deterministic and not info.kernel_choices


def test_the_cpu_back_end_accepts_the_flag(tiny):
    with Server.serve(tiny, "--deterministic") as server:
        assert server.client.info().deterministic


def test_the_reference_back_end_refuses_it_in_one_line(tiny):
    flags = "--port=0", "--grpc-port=0", "--kernels=reference", "--deterministic"
    done = run("serve", f"--model-id={tiny}", *flags)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "error: --deterministic needs the cpu or cuda back end" in done.stderr
