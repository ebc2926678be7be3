{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "shardline.name" . }}-shard
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "shardline.labels" (list . "shard") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "shardline.selector" (list . "shard") | nindent 6 }}
  policyTypes: [Ingress]
  # It names no ports, as the old pods of a rollout may have more ranks than the new.
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "shardline.selector" (list . "router") | nindent 14 }}
{{- with .Values.networkPolicy.routerClients }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "shardline.name" $ }}-router
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "shardline.labels" (list $ "router") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "shardline.selector" (list $ "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- toYaml . | nindent 8 }}
      ports: [{ port: http }, { port: grpc }]
{{- end }}
{{- end }}
