{{- $tls := .Values.server.tls.enabled -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "casecast.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "casecast.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: call
      {{- include "casecast.container" (list . "serve") | nindent 6 }}
      command:
        - python
        - -c
        - |
          import os
          from casecast import Client
          from store.errors import ForbiddenError, NotFoundError

          client = Client(
              "{{ include "casecast.name" (list . "server") }}:50051",
              token=os.environ.get("TOKEN"),
              {{- if $tls }}
              ca="/etc/tls/ca.crt",
              {{- end }}
              {{- if eq .Values.server.auth.mode "mtls" }}
              cert="/etc/tls/tls.crt",
              key="/etc/tls/tls.key",
              {{- end }}
          )
          try:
              client.get_model("no such process")
          except (NotFoundError, ForbiddenError):
              print("The server knows this caller and answers.")
      {{- if eq .Values.server.auth.mode "token" }}
      env:
        - name: TOKEN
          valueFrom: {secretKeyRef: {name: {{ include "casecast.tokenSecret" . }}, key: token}}
      {{- end }}
      resources: {requests: {cpu: 50m, memory: 64Mi}, limits: {memory: 256Mi}}
      {{- if $tls }}
      volumeMounts:
        - {name: tls, mountPath: /etc/tls, readOnly: true}
  volumes:
    - {name: tls, secret: {secretName: {{ include "casecast.tlsSecret" . }}}}
      {{- end }}
