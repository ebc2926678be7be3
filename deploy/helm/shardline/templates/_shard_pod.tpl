{{/* Takes the root, and the generation. */}}
{{- define "shardline.shardPod" -}}
{{- $root := first . -}}
{{- $role := list $root "shard" -}}
{{- $values := $root.Values -}}
{{- $shard := $values.shard -}}
{{- $size := int $shard.tensorParallel -}}
{{- $ports := include "shardline.shardPorts" $root | splitList " " -}}
{{- /* The router that holds a stopping pod may be told to stop a little later, and then drains. */ -}}
{{- $linger := add 20 $values.timeouts.deregisterSeconds $values.timeouts.drainSeconds -}}
metadata: {{- include "shardline.podMetadata" $role | nindent 2 }}
spec:
  {{- include "shardline.podSettings" $role | nindent 2 }}
  terminationGracePeriodSeconds: {{ add $linger 10 }}
  containers:
    - {{ include "shardline.containerSettings" $role | indent 6 | trim }}
      {{- if eq $size 1 }}
      command: [shardline, shard, "--listen=0.0.0.0:9000"]
      {{- else }}
      # A GPU goes to only one container, and NCCL links two directly only if both shards see both.
      # So all ranks share a container, which ends when one of them does.
      command:
        - bash
        - -c
        - |
          trap 'kill $$(jobs -p) 2>/dev/null; wait' EXIT
          trap 'exit 0' TERM INT
          {{- range $rank, $port := $ports }}
          shardline shard --listen=0.0.0.0:{{ $port }} --rank={{ $rank }} --host-share={{ add1 $rank }}/{{ $size }} "$@" &
          {{- end }}
          wait -n
        - shards
      {{- end }}
      args:
        {{- include "shardline.commonArgs" $root | nindent 8 }}
        - --kernels={{ ternary "cuda" "cpu" $shard.gpu }}
        - --num-shard={{ $size }}
        - --replica-name=$(POD_NAME)
        {{- with $values.kvOffload.memoryGb }}
        - --kv-offload-gb={{ . }}
        {{- end }}
        {{- with $values.kvOffload.diskGb }}
        # The volume's own folder is open to the pod's group, so the shard makes a private one.
        - --kv-offload-dir=/kv/cache
        - --kv-offload-dir-gb={{ . }}
        {{- end }}
        {{- range $shard.extraArgs }}
        - {{ quote . }}
        {{- end }}
      env:
        {{- include "shardline.commonEnv" . | nindent 8 }}
        - name: POD_NAME
          valueFrom:
            fieldRef: { fieldPath: metadata.name }
        # The ports of gloo and NCCL have no authentication, so they stay on loopback.
        - { name: SHARDLINE_COLLECTIVE_HOST, value: 127.0.0.1 }
        - { name: NCCL_SOCKET_IFNAME, value: lo }
        {{- if $values.modelVolume.readOnly }}
        - { name: TRITON_CACHE_DIR, value: /tmp/triton }
        - { name: SHARDLINE_WEIGHT_CACHE_DIR, value: /tmp/weights }
        {{- end }}
        {{- with $shard.extraEnv }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        {{- range $rank, $port := $ports }}
        - { name: rank-{{ $rank }}, containerPort: {{ $port }} }
        {{- end }}
      # The pod is ready once a router has taken it, which needs every rank's weights. So a rollout
      # also stops at the first pod if it is the new routers that are broken.
      startupProbe:
        exec:
          command: [shardline, health, "--shard=127.0.0.1:9000", --in-use]
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: {{ div (add $values.timeouts.loadSeconds 9) 10 }}
      livenessProbe:
        exec:
          command:
            - sh
            - -ec
            - |
              {{- range $ports }}
              shardline health --shard=127.0.0.1:{{ . }}
              {{- end }}
        periodSeconds: 30
        timeoutSeconds: {{ mul 10 $size }}
      lifecycle:
        preStop:
          exec:
            command: [sleep, {{ quote $linger }}]
      {{- $memory := mulf $size (addf $shard.memoryGi $values.kvOffload.memoryGb) | ceil | int }}
      resources:
        limits:
          cpu: {{ mul $size $shard.cpus | quote }}
          memory: {{ add $memory (ternary 1 0 (gt $size 1)) }}Gi
          {{- if $shard.gpu }}
          {{ quote $shard.gpuResource }}: {{ $size }}
          {{- end }}
      volumeMounts:
        - { name: models, mountPath: /data, readOnly: {{ $values.modelVolume.readOnly }} }
        - { name: tmp, mountPath: /tmp }
        {{- if gt $size 1 }}
        - { name: shm, mountPath: /dev/shm }
        {{- end }}
        {{- if $values.kvOffload.diskGb }}
        - { name: kv, mountPath: /kv }
        {{- end }}
        {{- with $shard.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - { name: tmp, emptyDir: {} }
    {{- if or $values.modelVolume.existingClaim (not $values.modelVolume.persistent) }}
    {{- include "shardline.modelVolume" $root | nindent 4 }}
    {{- end }}
    {{- if gt $size 1 }}
    # NCCL needs more than a container's default of 64 MiB.
    - { name: shm, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
    {{- end }}
    {{- with $shard.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
