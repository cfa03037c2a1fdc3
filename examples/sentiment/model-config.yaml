batchSize: 8
maxBatchDelay: 20
splitFailedBatches: true  # The handler has no side effects, so a bad request can fail alone.
