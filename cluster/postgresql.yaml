# The store of the fleet in rayservice.yaml: one PostgreSQL server, with no replica and no backup.
# To use a managed one in its place, change `args.store`. See docs/store.md.
apiVersion: v1
kind: Service
metadata:
  name: fleetserve-store
spec:
  clusterIP: None
  selector: {app: fleetserve-store}
  ports:
    - {name: postgresql, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fleetserve-store
spec:
  serviceName: fleetserve-store
  selector:
    matchLabels: {app: fleetserve-store}
  template:
    metadata:
      labels: {app: fleetserve-store}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 999 # the image's `postgres`
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: postgresql
          image: postgres:15
          env:
            - {name: POSTGRES_USER, value: fleetserve}
            - {name: POSTGRES_DB, value: fleetserve}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: fleetserve, key: store_password}
            - {name: PGDATA, value: /data/postgresql}
          ports:
            - {name: postgresql, containerPort: 5432}
          readinessProbe:
            exec:
              command: [pg_isready, --host, 127.0.0.1, --username, fleetserve]
          resources:
            limits: {cpu: "2", memory: 2Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
