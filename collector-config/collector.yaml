# For the OpenTelemetry Collector's contrib build. docs/backends.md says what it does.
# `$$` is how a Collector's configuration spells a dollar sign.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "${env:COLLECTOR_HOST:-localhost}:4317"}
      http: {endpoint: "${env:COLLECTOR_HOST:-localhost}:4318"}

processors:
  transform/drop_content:
    error_mode: propagate  # A batch that could not be cleaned is dropped.
    trace_statements:
      - context: span
        statements:
          - delete_matching_keys(span.attributes, "^(gen_ai[.](input[.]messages|output[.]messages|system_instructions|evaluation[.]explanation)|gen_ai[.]tool[.]call[.](arguments|result)|gen_ai[.]retrieval[.](query[.]text|documents)|gen_ai[.]memory[.](query|content|records)([.].*)?|gen_ai[.](prompt[.]variable[.].*|(prompt|completion)([.][0-9].*)?)|exception[.](message|stacktrace)|(build[.])?error[.]message|(input|output)[.](value|documents|images)([.][0-9].*)?|llm[.](input_messages|output_messages|prompts|choices|function_call|prompt_template[.](template|variables))([.].*)?|(retrieval[.]documents|embedding[.]embeddings|reranker[.](query|input_documents|output_documents))([.].*)?|((session|trace)[.])?(annotations|evaluations)[.][0-9]+[.].*[.](explanation|metadata)|tool_call[.]function[.]arguments|(audio|image|video)[.](url|transcript)|tool[.]parameters|(llm|embedding)[.]invocation_parameters|metadata)$$")
          - delete_key(span.attributes, "message") where IsMatch(scope.name, "^autogen")
          - delete_matching_keys(span.attributes, "^(pydantic_ai[.](all_messages|tool[.]deferral[.]metadata|decision[.](state|questions|answers))|final_result|model_request_parameters|tool_arguments|tool_response|prompt|inputs|embeddings)$$") where IsMatch(scope.name, "^pydantic-ai")
          - set(span.status.message, "")
      - context: spanevent
        statements:
          - delete_matching_keys(spanevent.attributes, "^(gen_ai[.](input[.]messages|output[.]messages|system_instructions|evaluation[.]explanation)|gen_ai[.]tool[.]call[.](arguments|result)|gen_ai[.]retrieval[.](query[.]text|documents)|gen_ai[.]memory[.](query|content|records)([.].*)?|gen_ai[.](prompt[.]variable[.].*|(prompt|completion)([.][0-9].*)?)|exception[.](message|stacktrace)|(build[.])?error[.]message|(input|output)[.](value|documents|images)([.][0-9].*)?|llm[.](input_messages|output_messages|prompts|choices|function_call|prompt_template[.](template|variables))([.].*)?|(retrieval[.]documents|embedding[.]embeddings|reranker[.](query|input_documents|output_documents))([.].*)?|((session|trace)[.])?(annotations|evaluations)[.][0-9]+[.].*[.](explanation|metadata)|tool_call[.]function[.]arguments|(audio|image|video)[.](url|transcript)|tool[.]parameters|(llm|embedding)[.]invocation_parameters|metadata)$$")
          - delete_matching_keys(spanevent.attributes, ".*") where IsMatch(spanevent.name, "^gen_ai[.](.*[.]message|choice|content[.].*)$$")
    metric_statements:
      - context: datapoint
        statements:
          - delete_matching_keys(datapoint.attributes, "^(gen_ai[.](input[.]messages|output[.]messages|system_instructions|evaluation[.]explanation)|gen_ai[.]tool[.]call[.](arguments|result)|gen_ai[.]retrieval[.](query[.]text|documents)|gen_ai[.]memory[.](query|content|records)([.].*)?|gen_ai[.](prompt[.]variable[.].*|(prompt|completion)([.][0-9].*)?)|exception[.](message|stacktrace)|(build[.])?error[.]message|(input|output)[.](value|documents|images)([.][0-9].*)?|llm[.](input_messages|output_messages|prompts|choices|function_call|prompt_template[.](template|variables))([.].*)?|(retrieval[.]documents|embedding[.]embeddings|reranker[.](query|input_documents|output_documents))([.].*)?|((session|trace)[.])?(annotations|evaluations)[.][0-9]+[.].*[.](explanation|metadata)|tool_call[.]function[.]arguments|(audio|image|video)[.](url|transcript)|tool[.]parameters|(llm|embedding)[.]invocation_parameters|metadata)$$")
      - context: exemplar  # It carries the attributes that a view took off its metric.
        statements:
          - delete_matching_keys(exemplar.filtered_attributes, ".*")
    log_statements:
      - context: log
        statements:
          - delete_matching_keys(log.attributes, "^(gen_ai[.](input[.]messages|output[.]messages|system_instructions|evaluation[.]explanation)|gen_ai[.]tool[.]call[.](arguments|result)|gen_ai[.]retrieval[.](query[.]text|documents)|gen_ai[.]memory[.](query|content|records)([.].*)?|gen_ai[.](prompt[.]variable[.].*|(prompt|completion)([.][0-9].*)?)|exception[.](message|stacktrace)|(build[.])?error[.]message|(input|output)[.](value|documents|images)([.][0-9].*)?|llm[.](input_messages|output_messages|prompts|choices|function_call|prompt_template[.](template|variables))([.].*)?|(retrieval[.]documents|embedding[.]embeddings|reranker[.](query|input_documents|output_documents))([.].*)?|((session|trace)[.])?(annotations|evaluations)[.][0-9]+[.].*[.](explanation|metadata)|tool_call[.]function[.]arguments|(audio|image|video)[.](url|transcript)|tool[.]parameters|(llm|embedding)[.]invocation_parameters|metadata)$$")
      - context: log
        conditions:
          - IsMatch(log.event_name, "^gen_ai[.](.*[.]message|choice|content[.].*)$$")
          - IsMatch(log.attributes["event.name"], "^gen_ai[.](.*[.]message|choice|content[.].*)$$")
          # The frameworks' own Python log lines quote arguments, results and exceptions.
          - IsMatch(scope.name, "^(agent_framework|autogen)")
        statements:
          - set(log.body, "(content dropped)")
          - delete_matching_keys(log.attributes, ".*")

  # A trace is kept if any one policy wants it. All its spans must reach the same Collector.
  tail_sampling:
    # From a trace's first span. Make it longer than your longest run, or a late denial can be dropped.
    decision_wait: ${env:DECISION_WAIT:-30s}
    decision_cache: {sampled_cache_size: 100000}  # Later spans of a kept trace are kept too.
    policies:
      - name: denied-or-asked
        type: string_attribute
        string_attribute: {key: loopgrid.verdict, values: [blocked, human_approval_required]}
      - name: observed-only
        type: string_attribute
        string_attribute: {key: spanseal.would_have, values: [blocked, human_approval_required]}
      - name: refused-after-the-verdict
        type: string_attribute
        string_attribute: {key: spanseal.refused, values: [".+"], enabled_regex_matching: true}
      - name: ungoverned
        type: boolean_attribute
        boolean_attribute: {key: spanseal.ungoverned, value: true}
      - name: errors
        type: status_code
        status_code: {status_codes: [ERROR]}
      - name: the-rest
        type: probabilistic
        probabilistic:
          sampling_percentage: ${env:KEEP_PERCENT:-100}

exporters:
  otlp_grpc/jaeger:
    endpoint: ${env:JAEGER_OTLP:-jaeger:4317}
    tls: {insecure: true}
  prometheus:
    endpoint: ${env:COLLECTOR_HOST:-localhost}:8889
  debug: {}  # Jaeger takes no logs. Put your log backend in its place.

service:
  pipelines:
    traces: {receivers: [otlp], processors: [transform/drop_content, tail_sampling], exporters: [otlp_grpc/jaeger]}
    metrics: {receivers: [otlp], processors: [transform/drop_content], exporters: [prometheus]}
    logs: {receivers: [otlp], processors: [transform/drop_content], exporters: [debug]}
