{{- if not .Values.database.existingSecret }}
{{- $postgres := list . "postgres" -}}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "casecast.metadata" $postgres | nindent 2 }}
spec:
  serviceName: {{ include "casecast.name" $postgres }}
  selector:
    matchLabels: {{- include "casecast.selector" $postgres | nindent 6 }}
  template:
    metadata: {{- include "casecast.podMetadata" $postgres | nindent 6 }}
    spec:
      {{- /* initdb needs a user that has a name, and 999 is the image's `postgres`. */}}
      {{- $user := dict "runAsUser" 999 "runAsGroup" 999 "fsGroup" 999 }}
      {{- $values := mergeOverwrite (deepCopy .Values) (dict "podSecurityContext" $user) }}
      {{- include "casecast.pod" (dict "Values" $values) | nindent 6 }}
      containers:
        - name: postgres
          {{- include "casecast.container" $postgres | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              if [ ! -d "$PGDATA" ]; then
                rm -rf "$PGDATA.new"
                printenv PASSWORD | initdb -D "$PGDATA.new" -U casecast --pwfile=/dev/stdin -A scram-sha-256 -E UTF8
                echo 'host all all all scram-sha-256' >> "$PGDATA.new/pg_hba.conf"
                echo 'CREATE DATABASE airflow' | postgres --single -D "$PGDATA.new" postgres
                mv "$PGDATA.new" "$PGDATA"
              fi
              chmod 700 "$PGDATA"
              exec postgres -h 0.0.0.0 -p 5432 -k '' -c max_connections=300
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/cluster}
            - name: PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "casecast.databaseSecret" . }}, key: password}}
          ports:
            - {name: postgres, containerPort: 5432}
          readinessProbe:
            exec: {command: [pg_isready, -h, 127.0.0.1, -p, "5432", -U, casecast, -d, postgres]}
          resources: {{ .Values.database.bundled.resources | toJson }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory}}
  volumeClaimTemplates:
    - {{- include "casecast.claim" (list . "data" .Values.database.bundled.storage) | nindent 6 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "casecast.metadata" $postgres | nindent 2 }}
spec:
  selector: {{- include "casecast.selector" $postgres | nindent 4 }}
  ports:
    - {name: postgres, port: 5432, targetPort: postgres}
{{- end }}
