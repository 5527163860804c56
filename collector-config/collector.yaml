# For the OpenTelemetry Collector's contrib build. docs/tracing.md says what it does.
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
          # Only attributes that are known to hold no content are kept. KEEP_ATTRIBUTES is a pattern for your own.
          - &keep_known "keep_matching_keys(attributes, \"^(\
              (loopgrid|spanseal)[.].*|\
              gen_ai[.](system|(operation|provider|prompt|workflow|evaluation)[.]name|(output|token)[.]type|usage[.].*)|\
              gen_ai[.](agent[.](id|name|version|description)|(conversation|data_source|memory[.]store)[.]id)|\
              gen_ai[.]tool[.](name|type|description|definitions|call[.]id)|\
              gen_ai[.]request[.](model|max_tokens|temperature|top_[kp]|seed|stream|(frequency|presence)_penalty)|\
              gen_ai[.](response[.](id|model|finish_reasons|time_to_first_chunk)|evaluation[.]score[.](label|value))|\
              mcp[.](method[.]name|protocol[.]version|session[.]id)|jsonrpc[.](request[.]id|protocol[.]version)|\
              (error|exception)[.]type|exception[.]escaped|event[.]name|log[.]record[.]uid|(session|user|enduser)[.]id|\
              (server|client)[.](address|port)|network[.].*|url[.](scheme|template)|thread[.](id|name)|\
              code[.](function([.]name)?|file[.]path|filepath|line[.]number|lineno|namespace)|\
              http[.](route|method|scheme|status_code|request[.](method|resend_count)|response[.]status_code)|\
              rpc[.](system([.]name)?|service|method|(grpc|response)[.]status_code)|\
              db[.](system([.]name)?|name|namespace|(collection|operation)[.]name|query[.]summary|response[.]status_code)|\
              messaging[.](system|operation([.](name|type))?|destination([.]name)?|message[.](id|type))|\
              (workflow|executor|edge_group)[.](id|type)|edge_group[.](delivered|delivery_status)|build[.]error[.]type|\
              message[.](type|payload_type|(source|target|destination_executor)_id)|\
              (openinference|traceloop)[.]span[.]kind|traceloop[.](workflow|entity)[.]name|(tool|agent)[.]name|\
              llm[.](model_name|provider|system|token_count[.].*|cost[.].*|tools[.][0-9]+[.]tool[.]json_schema)|\
              (input|output)[.]mime_type|embedding[.]model_name|\
              ${env:KEEP_ATTRIBUTES:-})$$\")"
          - set(span.status.message, "")
      - context: spanevent
        statements: [*keep_known]
    metric_statements:
      - context: datapoint
        statements:
          # Dropping every unknown attribute would merge a metric's series, so here content goes by its known names.
          - delete_matching_keys(datapoint.attributes, "^(gen_ai[.](input[.]messages|output[.]messages|system_instructions|evaluation[.]explanation)|gen_ai[.]tool[.]call[.](arguments|result)|gen_ai[.]retrieval[.](query[.]text|documents)|gen_ai[.]memory[.](query|content|records)([.].*)?|gen_ai[.](prompt[.]variable[.].*|(prompt|completion)([.][0-9].*)?)|exception[.](message|stacktrace)|(build[.])?error[.]message|(input|output)[.](value|documents|images)([.][0-9].*)?|llm[.](input_messages|output_messages|prompts|choices|function_call|prompt_template[.](template|variables))([.].*)?|(retrieval[.]documents|embedding[.]embeddings|reranker[.](query|input_documents|output_documents))([.].*)?|((session|trace)[.])?(annotations|evaluations)[.][0-9]+[.].*[.](explanation|metadata)|tool_call[.]function[.]arguments|(audio|image|video)[.](url|transcript)|tool[.]parameters|(llm|embedding)[.]invocation_parameters|metadata)$$")
      - context: exemplar  # It carries the attributes that a view took off its metric.
        statements:
          - delete_matching_keys(exemplar.filtered_attributes, ".*")
    log_statements:
      - context: log
        statements: [*keep_known]
      - context: log
        conditions:
          # A named event's body is its payload.
          - log.event_name != "" and not IsMatch(log.event_name, "^(spanseal[.].*|${env:KEEP_ATTRIBUTES:-})$$")
          - log.attributes["event.name"] != nil and not IsMatch(log.attributes["event.name"], "^(spanseal[.].*|${env:KEEP_ATTRIBUTES:-})$$")
          # The frameworks' own Python log lines quote arguments, results and exceptions.
          - IsMatch(scope.name, "^(agent_framework|autogen|google_adk)")
        statements:
          - set(log.body, "(content dropped)")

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
