# From the root of the repository:
#   docker build -f deploy/node.Dockerfile -t localhost/poolmgr-node:1 .
FROM node:22-slim
COPY --chmod=644 examples/node/runtime.cjs /runtime.cjs
USER 10001
ENTRYPOINT ["node", "/runtime.cjs"]
