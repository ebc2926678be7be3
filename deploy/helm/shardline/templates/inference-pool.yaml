{{- if .Values.inferencePool.enabled }}
{{- $picker := .Values.inferencePool.endpointPicker }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "shardline.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "shardline.labels" (list . "router") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "shardline.selector" (list . "router") | nindent 6 }}
  targetPorts:
    - number: 3000
  endpointPickerRef:
    name: {{ quote $picker.name }}
    port: { number: {{ $picker.port }} }
    failureMode: {{ $picker.failureMode }}
{{- end }}
