{{- if .Values.podDisruptionBudget.enabled }}
{{- range list "router" "shard" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "shardline.name" $ }}-{{ . }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "shardline.labels" (list $ .) | nindent 4 }}
spec:
  maxUnavailable: 1
  # A router that holds no replica must not hold up the drain of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "shardline.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
