# What the routes cannot say about themselves: query parameters, bodies and replies.
# Paths are written without their parameters' names. `any` stands for every method not listed.

description: >-
  A PyTorch model server that speaks TorchServe's API. This describes the routes of one listener.

anything: &anything
  "*/*": {}

body: &body
  description: What the model's handler expects.
  content:
    application/json: {schema: {}}
    text/plain: {schema: {type: string}}
    application/octet-stream: {schema: {type: string, format: binary}}
    multipart/form-data: {schema: {type: object, additionalProperties: {type: string, format: binary}}}
    application/x-www-form-urlencoded: {schema: {type: object, additionalProperties: {type: string}}}

# For a route that is not listed below.
generic:
  requestBody:
    content:
      application/json: {schema: {}}
      application/octet-stream: {schema: {type: string, format: binary}}
  responses:
    2XX: {description: Success., content: *anything}
    default: {description: "An error, in the format of the route's protocol.", content: *anything}

prediction: &prediction
  requestBody: *body
  responses:
    "200":
      description: What the handler returned, in chunks if it streams.
      headers:
        Server-Timing: {description: Milliseconds in the queue and in the handler., schema: {type: string}}
      content: *anything
    "413": {$ref: "#/components/responses/Error"}
    "503": {description: "The handler failed, the queue is full, or there is no worker.", content: *anything}
    "504": {description: The handler ran past its timeout., content: *anything}
    default: {description: "An error, or a status that the handler chose.", content: *anything}

# The Open Inference Protocol.
infer: &infer
  any:
    parameters:
      - name: Inference-Header-Content-Length
        in: header
        description: With raw tensors after the JSON, the JSON's length in bytes.
        schema: {type: integer, minimum: 0}
      - {name: Content-Encoding, in: header, schema: {type: string, enum: [identity, gzip, deflate]}}
    requestBody:
      description: An inference request. A handler with a format of its own takes that too.
      content:
        application/json: {schema: {$ref: "#/components/schemas/InferenceRequest"}}
        application/octet-stream: {schema: {type: string, format: binary}}
    responses:
      "200":
        description: The outputs, or whatever a handler with a format of its own returned.
        headers:
          Inference-Header-Content-Length: {description: As in the request., schema: {type: integer}}
        content:
          application/json: {schema: {anyOf: [{$ref: "#/components/schemas/InferenceResponse"}, {nullable: true}]}}
          "*/*": {}
      "400": {$ref: "#/components/responses/Error"}
      default: {description: "An error, or a status that the handler chose.", content: *anything}

metadata: &metadata
  get:
    responses:
      "200":
        description: The model's metadata.
        content:
          application/json: {schema: {$ref: "#/components/schemas/ModelMetadata"}}

ready: &ready
  get:
    responses:
      "200":
        description: Ready.
        content: &readiness
          application/json:
            schema: {type: object, required: [ready], properties: {name: {type: string}, ready: {type: boolean}}}
      "503": {description: Not ready., content: *readiness}

status: &status
  application/json: {schema: {$ref: "#/components/schemas/Status"}}

change: &change
  "200": {description: Done., content: *status}
  "202": {description: Workers are starting or stopping., content: *status}

openapi: &openapi
  responses:
    "200":
      description: An OpenAPI document.
      content:
        application/json: {schema: {type: object, required: [openapi, info, paths]}}

count: &count {type: integer, minimum: 0, maximum: 2147483647}
amount: &amount {type: number, minimum: 0, maximum: 2147483647}
workers: &workers {type: integer, minimum: 0, maximum: 256}

model: &model
  options: *openapi
  get:
    parameters:
      - {name: customized, in: query, description: Ask the handler to describe itself., schema: {type: boolean, default: false}}
    responses:
      "200":
        description: One entry for each version asked for.
        content:
          application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Model"}}}
  put:
    parameters:
      - {name: min_worker, in: query, schema: {<<: *workers, default: 1}}
      - {name: max_worker, in: query, description: At least min_worker; by default the same., schema: *workers}
      - {name: synchronous, in: query, description: Wait for the workers., schema: {type: boolean, default: false}}
      - {name: model_version, in: query, description: If the path names none., schema: {type: string}}
    responses: *change
  delete:
    responses:
      "200": {description: Unregistered., content: *status}

paths:
  /: {options: *openapi}
  /openapi.json: {get: *openapi}
  /api-description: {get: *openapi}

  /ping: &health
    any:
      responses:
        "200": {description: All is well., content: *status}
        5XX:
          description: Something is not.
          content:
            application/json: {schema: {type: object}}
  /livez: *health
  /readyz: *health

  /predictions/{}: {any: *prediction, options: *openapi}
  /predictions/{}/{}: {any: *prediction, options: *openapi}
  /predictions/{}/{}/{}: &predictions {any: *prediction}
  /explanations/{}: *predictions
  /explanations/{}/{}: *predictions
  /models/{}/invoke: *predictions
  /console/predictions/{}/{}: *predictions
  /invocations:
    any:
      <<: *prediction
      parameters:
        - {name: model_name, in: query, description: By default the only start-up model., schema: {type: string}}

  /{}/predict: *predictions
  /{}/{}/predict: *predictions
  /execution-parameters:
    get:
      responses:
        "200":
          description: Settings for a batch transform job.
          content:
            application/json:
              schema:
                type: object
                required: [MaxConcurrentTransforms, BatchStrategy, MaxPayloadInMB]
                properties:
                  MaxConcurrentTransforms: {type: integer, minimum: 1}
                  BatchStrategy: {type: string, enum: [MULTI_RECORD]}
                  MaxPayloadInMB: {type: integer, minimum: 1}

  "/v1/models/{}:predict": *predictions
  "/v1/models/{}:explain": *predictions
  /v1/models/{}:
    get:
      responses:
        "200": {description: Whether it is ready., content: *readiness}
  /v1/models:
    get:
      responses:
        "200":
          description: Every model's name.
          content:
            application/json:
              schema: {type: object, required: [models], properties: {models: &names {type: array, items: {type: string}}}}

  /v2:
    get:
      responses:
        "200":
          description: The server's metadata.
          content:
            application/json:
              schema:
                type: object
                required: [name, version, extensions]
                properties: {name: {type: string}, version: {type: string}, extensions: *names}
  /v2/health/live:
    get:
      responses:
        "200":
          description: Live.
          content: &liveness
            application/json: {schema: {type: object, required: [live], properties: {live: {type: boolean}}}}
        "503": {description: Only a restart can help., content: *liveness}
  /v2/health/ready: *ready
  /v2/models/{}: *metadata
  /v2/models/{}/versions/{}: *metadata
  /v2/models/{}/ready: *ready
  /v2/models/{}/versions/{}/ready: *ready
  /v2/models/{}/infer: *infer
  /v2/models/{}/versions/{}/infer: *infer
  /v2/models/{}/explain: *infer
  /v2/models/{}/versions/{}/explain: *infer

  /models:
    get:
      parameters:
        - {name: limit, in: query, description: "From 1 to 100; any other number means 100.", schema: {type: integer}}
        - {name: next_page_token, in: query, description: From the page before., schema: *count}
      responses:
        "200":
          description: One page of models.
          content:
            application/json: {schema: {$ref: "#/components/schemas/ModelList"}}
    post:
      parameters:
        - name: url
          in: query
          description: An archive in the model store, or a URL that allowed_urls permits. Required, here or in the body.
          schema: &url {type: string, minLength: 1}
        - {name: model_name, in: query, description: In place of the manifest's., schema: &text {type: string}}
        - {name: handler, in: query, description: In place of the manifest's., schema: &handler {type: string, maxLength: 1000}}
        - {name: runtime, in: query, schema: &runtime {type: string, default: python}}
        - {name: batch_size, in: query, description: 0 leaves it to the model., schema: *count}
        - {name: max_batch_delay, in: query, description: Milliseconds., schema: *amount}
        - {name: response_timeout, in: query, description: Seconds; 0 leaves it to the model., schema: *amount}
        - {name: startup_timeout, in: query, description: Seconds; 0 leaves it to the model., schema: *amount}
        - {name: initial_workers, in: query, schema: *workers}
        - {name: synchronous, in: query, description: Wait for the workers., schema: &wait {type: boolean, default: true}}
      requestBody:
        description: The same parameters, which then beat those in the query.
        content:
          application/json:
            schema:
              type: object
              properties:
                url: *url
                model_name: *text
                handler: *handler
                runtime: *runtime
                batch_size: *count
                max_batch_delay: *amount
                response_timeout: *amount
                startup_timeout: *amount
                initial_workers: *workers
                synchronous: *wait
      responses: *change
  /models/{}: *model
  /models/{}/{}: *model
  /models/{}/{}/set-default:
    put:
      responses:
        "200": {description: Done., content: *status}

  /wfpredict/{}:
    any:
      requestBody: *body
      responses:
        "200":
          description: The output of the last node, or of several by name.
          headers:
            Server-Timing: {description: Milliseconds in each node., schema: {type: string}}
          content: *anything
  /workflows:
    get:
      parameters:
        - {name: limit, in: query, description: "From 1 to 100; any other number means 100.", schema: {type: integer}}
        - {name: next_page_token, in: query, description: From the page before., schema: *count}
      responses:
        "200":
          description: One page of workflows.
          content:
            application/json:
              schema:
                type: object
                required: [workflows]
                properties:
                  nextPageToken: {type: string, description: Absent on the last page.}
                  workflows: {type: array, items: {$ref: "#/components/schemas/Workflow"}}
                  startupErrors: {type: object, additionalProperties: {type: string}}
    post:
      parameters:
        - {name: url, in: query, description: "An archive in the workflow store, or a URL that allowed_urls permits. Required, here or in the body.", schema: *url}
        - {name: workflow_name, in: query, description: In place of the manifest's., schema: *text}
        - {name: response_timeout, in: query, description: "Seconds, for each node.", schema: *amount}
        - {name: startup_timeout, in: query, description: "Seconds, for each node.", schema: *amount}
      requestBody:
        description: The same parameters, which then beat those in the query.
        content:
          application/json:
            schema:
              type: object
              properties: {url: *url, workflow_name: *text, response_timeout: *amount, startup_timeout: *amount}
      responses:
        "200": {description: Every node is ready., content: *status}
  /workflows/{}:
    get:
      responses:
        "200":
          description: A list of one.
          content:
            application/json: {schema: {type: array, items: {$ref: "#/components/schemas/Workflow"}}}
    delete:
      responses:
        "200": {description: Unregistered., content: *status}

  /v1/embeddings:
    post:
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [model, input]
              properties:
                model: {type: string}
                input: {oneOf: [{type: string, minLength: 1}, {type: array, minItems: 1, maxItems: 2048, items: {type: string, minLength: 1}}]}
                dimensions: {type: integer, minimum: 1}
                encoding_format: {type: string, enum: [float, base64]}
      responses:
        "200": {description: "One vector for each input.", content: {application/json: {schema: {type: object, required: [object, data, model, usage]}}}}
        default: {description: "An error, as OpenAI's clients read it.", content: {application/json: {schema: {type: object, required: [error], properties: {error: {type: object, required: [message, type]}}}}}}

  /console:
    get:
      responses:
        "200":
          description: The page.
          content:
            text/html: {schema: {type: string}}
  /console/assets/{}:
    get:
      responses:
        "200": {description: "A script, a style sheet or an icon.", content: *anything}
  /console/state:
    get:
      parameters:
        - {name: model, in: query, description: "The name/version whose failures to include.", schema: *text}
      responses:
        "200":
          description: For the console only; its fields may change.
          content:
            application/json: {schema: {type: object, required: [version, time, models]}}

  /token:
    get:
      parameters:
        - {name: type, in: query, required: true, schema: {type: string, enum: [inference, management]}}
      responses:
        "200": {description: The new key is in the key file.}

  /metrics:
    get:
      parameters:
        - {name: "name[]", in: query, description: Only these metrics., schema: {type: array, items: {type: string}}}
      responses:
        "200":
          description: Prometheus's text format, version 0.0.4.
          content:
            text/plain: {schema: {type: string}}

components:
  securitySchemes:
    key:
      type: http
      scheme: bearer
      description: The inference key or the management key; for /token, the API key.

  responses:
    Error:
      description: An error.
      content:
        application/json: {schema: {$ref: "#/components/schemas/Error"}}

  schemas:
    Error:
      type: object
      required: [code, type, message]
      properties:
        code: {type: integer, description: The HTTP status.}
        type: {type: string, example: ModelNotFoundException}
        message: {type: string}
        error: {type: string, description: "The message again, on the routes under /v2."}

    TensorMetadata:
      type: object
      required: [name, datatype, shape]
      properties: &tensor
        name: {type: string}
        datatype:
          type: string
          enum: [BOOL, UINT8, UINT16, UINT32, UINT64, INT8, INT16, INT32, INT64, FP16, BF16, FP32, FP64, BYTES]
        shape: {type: array, maxItems: 32, items: {type: integer, minimum: -1}}

    Tensor:
      type: object
      required: [name, datatype, shape]
      properties:
        <<: *tensor
        data: {type: array, items: {}, description: "Row-major, flat or nested. Absent if the tensor is raw."}
        parameters: {type: object, properties: {binary_data_size: {type: integer, minimum: 0}}}

    InferenceRequest:
      type: object
      required: [inputs]
      properties:
        id: {type: string}
        parameters: {type: object, properties: {binary_data_output: {type: boolean}}}
        inputs: {type: array, minItems: 1, maxItems: 1000, items: {$ref: "#/components/schemas/Tensor"}}
        outputs:
          type: array
          maxItems: 1000
          items:
            type: object
            required: [name]
            properties:
              name: {type: string}
              parameters: {type: object, properties: {binary_data: {type: boolean}}}

    InferenceResponse:
      type: object
      required: [id, model_name, model_version, outputs]
      properties:
        id: {type: string}
        model_name: {type: string}
        model_version: {type: string}
        outputs: {type: array, items: {$ref: "#/components/schemas/Tensor"}}

    ModelMetadata:
      type: object
      required: [name, versions, platform, inputs, outputs]
      properties:
        name: {type: string}
        versions: *names
        platform: {type: string}
        inputs: &ports {type: array, items: {$ref: "#/components/schemas/TensorMetadata"}}
        outputs: *ports

    Status:
      type: object
      required: [status]
      properties:
        status: {type: string}

    ModelList:
      type: object
      required: [models]
      properties:
        nextPageToken: {type: string, description: Absent on the last page.}
        models:
          type: array
          items:
            type: object
            required: [modelName, modelUrl]
            properties:
              modelName: {type: string}
              modelUrl: {type: string}
        startupErrors:
          type: object
          description: Why each of these start-up models could not be opened.
          additionalProperties: {type: string}

    Model:
      type: object
      required: [modelName, modelVersion, modelUrl, status, minWorkers, maxWorkers, batchSize, workers, failures]
      properties:
        modelName: {type: string}
        modelVersion: {type: string}
        modelUrl: {type: string}
        status: {type: string, enum: [READY, LOADING, FAILED, IDLE]}
        defaultVersion: {type: boolean}
        loadedAtStartup: {type: boolean}
        runtime: {type: string}
        minWorkers: {type: integer}
        maxWorkers: {type: integer}
        batchSize: {type: integer}
        maxBatchDelay: {type: number, description: Milliseconds.}
        responseTimeout: {type: number, description: Seconds.}
        startupTimeout: {type: number, description: Seconds.}
        maxRetryTimeoutInSec: {type: number}
        clientTimeoutInMills: {type: number}
        parallelType: {type: string}
        parallelLevel: {type: integer}
        deviceType: {type: string, enum: [cpu, gpu]}
        deviceIds: {type: array, items: {type: integer}}
        continuousBatching: {type: boolean}
        useJobTicket: {type: boolean}
        useVenv: {type: boolean}
        stateful: {type: boolean}
        sequenceMaxIdleMSec: {type: number}
        sequenceTimeoutMSec: {type: number}
        maxNumSequence: {type: integer}
        maxSequenceJobQueueSize: {type: integer}
        jobQueueStatus:
          type: object
          properties:
            remainingCapacity: {type: integer}
            pendingRequests: {type: integer}
        workers: {type: array, items: {$ref: "#/components/schemas/Worker"}}
        restarts: {type: integer}
        failures: {type: array, items: {$ref: "#/components/schemas/Failure"}}
        customizedMetadata: {type: object}

    Workflow:
      type: object
      required: [workflowName, workflowUrl]
      properties:
        workflowName: {type: string}
        workflowUrl: {type: string}
        minWorkers: {type: integer}
        maxWorkers: {type: integer}
        batchSize: {type: integer}
        maxBatchDelay: {type: integer}
        workflowDag: {type: string}
        nodes:
          type: array
          items:
            type: object
            properties:
              name: {type: string}
              kind: {type: string, enum: [model, function]}
              modelName: {type: string}
              status: {type: string}
              children: {type: array, items: {type: string}}
              timeoutMs: {type: integer}
              retryAttempts: {type: integer}

    Worker:
      type: object
      required: [id, startTime, status, pid]
      properties:
        id: {type: string}
        startTime: {type: string, format: date-time}
        status: {type: string, enum: [LOADING, READY, UNLOADING]}
        state: {type: string, enum: [LOADING, READY, DRAINING]}
        busy: {type: boolean}
        placement: {type: string, enum: [thread, process]}
        placementReason: {type: string}
        device: {type: string}
        pid: {type: integer}
        memoryUsage: {type: integer, description: "Bytes; for a thread, those of the whole server."}
        gpu: {type: boolean}
        gpuUsage: {type: string}

    Failure:
      type: object
      required: [time, kind, type, message]
      properties:
        time: {type: string, format: date-time}
        kind: {type: string, enum: [load, handler, timeout, death, stall]}
        type: {type: string}
        message: {type: string}
        file: {type: string}
        line: {type: integer}
        missingPackage: {type: string}
        traceback: {type: string, description: Only for the management key.}
