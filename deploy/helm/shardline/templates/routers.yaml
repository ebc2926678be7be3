{{- $name := include "shardline.name" . }}
{{- $role := list . "router" }}
{{- $router := .Values.router }}
{{- $secrets := .Values.secrets }}
{{- $timeouts := .Values.timeouts }}
{{- $stopSeconds := add $timeouts.deregisterSeconds $timeouts.drainSeconds 10 }}
{{- $shards := list }}
{{- range include "shardline.shardPorts" . | splitList " " }}
{{- $shards = append $shards (printf "%s-shard.%s.svc:%s" $name $.Release.Namespace .) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-router
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "shardline.labels" $role | nindent 4 }}
spec:
  replicas: {{ $router.replicas }}
  strategy:
    type: RollingUpdate
    {{- if lt (int $router.replicas) (int .Values.shard.replicas) }}
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
    {{- else }}
    # One more router would get no replica, and the rollout would wait for it forever.
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
    {{- end }}
  minReadySeconds: 5
  # A new router may have to wait until a pod of shards has stopped and loaded again.
  progressDeadlineSeconds: {{ add $stopSeconds $timeouts.loadSeconds 300 }}
  selector:
    matchLabels: {{- include "shardline.selector" $role | nindent 6 }}
  template:
    metadata: {{- include "shardline.podMetadata" $role | nindent 6 }}
    spec:
      {{- include "shardline.podSettings" $role | nindent 6 }}
      terminationGracePeriodSeconds: {{ $stopSeconds }}
      containers:
        - {{ include "shardline.containerSettings" $role | indent 10 | trim }}
          command: [shardline, router]
          args:
            {{- include "shardline.commonArgs" . | nindent 12 }}
            - --hostname=0.0.0.0
            - --port=3000
            - --grpc-port=50051
            - --shards={{ join "," $shards }}
            - --graceful-termination-timeout={{ int $timeouts.drainSeconds }}
            - --recovery-timeout={{ add $stopSeconds $timeouts.loadSeconds }}
            {{- with .Values.model.servedName }}
            - {{ print "--served-model-name=" . | quote }}
            {{- end }}
            {{- if $secrets.apiKeysFile.name }}
            - --api-keys-file=/etc/shardline/keys/keys.yaml
            {{- end }}
            {{- range $router.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "shardline.commonEnv" (list . (include "shardline.generation" .)) | nindent 12 }}
            {{- if $secrets.apiKey.name }}
            - name: SHARDLINE_API_KEY
              valueFrom:
                secretKeyRef: {{ toJson $secrets.apiKey }}
            {{- end }}
            {{- with $router.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - { name: http, containerPort: 3000 }
            - { name: grpc, containerPort: 50051 }
          startupProbe:
            httpGet: { path: /health/live, port: http }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /health/live, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int $timeouts.deregisterSeconds | quote }}]
          resources: {{- toYaml $router.resources | nindent 12 }}
          volumeMounts:
            - { name: models, mountPath: /data, readOnly: {{ .Values.modelVolume.readOnly }} }
            - { name: tmp, mountPath: /tmp }
            {{- if $secrets.apiKeysFile.name }}
            # A whole folder, as a file that is mounted by subPath is never updated.
            - { name: keys, mountPath: /etc/shardline/keys, readOnly: true }
            {{- end }}
            {{- with $router.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - { name: tmp, emptyDir: {} }
        {{- include "shardline.modelVolume" . | nindent 8 }}
        {{- if $secrets.apiKeysFile.name }}
        - name: keys
          secret:
            secretName: {{ quote $secrets.apiKeysFile.name }}
            items:
              - { key: {{ quote $secrets.apiKeysFile.key }}, path: keys.yaml }
        {{- end }}
        {{- with $router.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "shardline.labels" $role | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "shardline.selector" $role | nindent 4 }}
  ports:
    - { name: http, port: {{ .Values.service.httpPort }}, targetPort: http, appProtocol: http }
    - { name: grpc, port: {{ .Values.service.grpcPort }}, targetPort: grpc, appProtocol: kubernetes.io/h2c }
