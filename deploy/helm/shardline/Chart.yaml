apiVersion: v2
name: shardline
description: An LLM server, as several routers that share the replicas of one model
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
