# Needs the image from deploy/Dockerfile, and a Secret named vinotap with two entries:
# api-keys, with a TENANT:KEY on each line, and store, a Redis or Valkey URL.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vinotap-service
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: vinotap-service}
  template:
    metadata:
      labels: {app: vinotap-service}
    spec:
      enableServiceLinks: false  # they would add variables that begin with VINOTAP_
      terminationGracePeriodSeconds: 90  # the pause before SIGTERM, then --grace-period, and some to spare
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: service
          image: registry.example/vinotap:0.1.0  # yours, built from the Dockerfile
          args: [service, --health-port, "9001", --grace-period, "60", --api-key-file, /secrets/api-keys]
          env:
            - name: VINOTAP_STORE
              valueFrom:
                secretKeyRef: {name: vinotap, key: store}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9001}
          resources:
            limits: {cpu: "4", memory: 4Gi}
          startupProbe:  # the first start downloads and converts the model
            grpc: {port: 50051}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 50051}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop:  # until the gateways have looked the name up again
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - {name: data, emptyDir: {}}
        - {name: secrets, secret: {secretName: vinotap}}
---
# Headless, so that the name stands for every replica and the gateway chooses among them.
apiVersion: v1
kind: Service
metadata:
  name: vinotap-service
spec:
  clusterIP: None
  selector: {app: vinotap-service}
  ports:
    - {name: grpc, port: 50051}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: vinotap-service
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: vinotap-service}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vinotap-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: vinotap-gateway}
  template:
    metadata:
      labels: {app: vinotap-gateway}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: gateway
          image: registry.example/vinotap:0.1.0  # yours, built from the Dockerfile
          args: [gateway, --target, "vinotap-service:50051", --grace-period, "60", --api-key-file, /secrets/api-keys]
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 250m}
            limits: {memory: 1Gi}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: http}
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - {name: secrets, secret: {secretName: vinotap}}
---
apiVersion: v1
kind: Service
metadata:
  name: vinotap
spec:
  selector: {app: vinotap-gateway}
  ports:
    - {name: http, port: 80, targetPort: http}
