apiVersion: apps/v1
kind: Deployment
metadata:
  name: router
  namespace: poolmgr-router
spec:
  replicas: 3
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: router
  template:
    metadata:
      labels:
        app.kubernetes.io/name: router
    spec:
      serviceAccountName: router
      # Enough for -shutdown-delay, the longest request, and the handover.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: router
      containers:
        - name: router
          image: localhost/poolmgr-router:1
          args:
            - -addr=:8080
            - -admin-addr=:9090
            - -peers-addr=:8082
            - -functions=/functions
            - -backend=kube
            - -namespace=poolmgr-functions
            - -handover
            - -max-function-timeout=1m
            # Nodes go on sending requests for a moment after the pod is told to stop.
            - -shutdown-delay=5s
            - -shell-image=localhost/poolmgr-router:1
            - -python-image=localhost/poolmgr-python:1
            - -loader-image=localhost/poolmgr-loader:1
          ports:
            - name: http
              containerPort: 8080
            - name: admin
              containerPort: 9090
            - name: peers
              containerPort: 8082
          readinessProbe:
            httpGet:
              path: /healthz
              port: admin
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
            limits:
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: functions
              mountPath: /functions
              readOnly: true
      volumes:
        - name: functions
          configMap:
            name: functions
---
apiVersion: v1
kind: Service
metadata:
  name: router
  namespace: poolmgr-router
spec:
  selector:
    app.kubernetes.io/name: router
  ports:
    - name: http
      port: 80
      targetPort: http
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: router
  namespace: poolmgr-router
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: router
