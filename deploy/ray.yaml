# serve deploy deploy/ray.yaml
#
# Start Ray on every node with these variables. Serve's default proxy loses cancellations and statuses.
#   RAY_SERVE_THROUGHPUT_OPTIMIZED=1
#   RAY_SERVE_ENABLE_HA_PROXY=1
#   RAY_SERVE_HAPROXY_BALANCE_ALGORITHM='hdr(x-vinotap-affinity)'
# Leave RAY_SERVE_HAPROXY_RETRY_ON unset, or a request that kills its replica is sent on to the next.
grpc_options:
  port: 50051
  grpc_servicer_functions:
    - vinotap.v1.generation_pb2_grpc.add_GenerationServiceServicer_to_server
    - vinotap.v1.conversation_pb2_grpc.add_ConversationServiceServicer_to_server
    - vinotap.v1.response_pb2_grpc.add_ResponseServiceServicer_to_server
    - vinotap.v1.status_pb2_grpc.add_StatusServiceServicer_to_server
    - vinotap.v1.model_pb2_grpc.add_ModelServiceServicer_to_server
    - vinotap.v1.embedding_pb2_grpc.add_EmbeddingServiceServicer_to_server
    - vinotap.v1.transcription_pb2_grpc.add_TranscriptionServiceServicer_to_server
http_options:
  host: 127.0.0.1  # also for gRPC; set an API key before you open it up
  port: 8100
applications:
  - name: vinotap
    import_path: vinotap_service.cli.cluster:app
    args:  # the keys of a config file; every replica serves all of these models
      models:
        - source: HuggingFaceTB/SmolVLM-256M-Instruct
      store: redis://valkey:6379/0  # yours
      threads: 4  # the CPUs that Ray reserves for each replica
    deployments:
      - name: vinotap
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          target_ongoing_requests: 12
