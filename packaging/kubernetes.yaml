# Two daemons for one subscription. One replicates, and the other stands by and takes over.
#
#   kubectl create secret generic pgbraid-shop --from-file=shop.toml
#   kubectl apply -f kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pgbraid-shop
spec:
  replicas: 2
  selector:
    matchLabels:
      app: pgbraid-shop
  template:
    metadata:
      labels:
        app: pgbraid-shop
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65534
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app: pgbraid-shop
      containers:
        - name: pgbraid
          # The image that you have built from the Containerfile and pushed to your registry.
          image: pgbraid
          args: [run, --config=/etc/pgbraid/shop.toml, "--metrics=:9187", --spool-dir=/spool, --log-format=json]
          ports:
            - name: metrics
              containerPort: 9187
          # /healthz fails while the subscription is blocked, which a restart does not cure. Alert on the metrics instead.
          livenessProbe:
            tcpSocket:
              port: metrics
          resources:
            requests:
              cpu: "1"
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /etc/pgbraid
              readOnly: true
            - name: spool
              mountPath: /spool
      volumes:
        - name: config
          secret:
            secretName: pgbraid-shop
            defaultMode: 0440
        # It needs room for --spool-limit. Nothing in it has to outlast the pod.
        - name: spool
          emptyDir: {}
