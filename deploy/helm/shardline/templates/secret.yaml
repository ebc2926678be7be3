{{- if not .Values.secrets.shard.name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "shardline.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "shardline.labels" (list . "shard") | nindent 4 }}
data:
  {{ quote .Values.secrets.shard.key }}: {{ include "shardline.generatedSecret" . | quote }}
{{- end }}
