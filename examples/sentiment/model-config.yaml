batchSize: 8
maxBatchDelay: 20
