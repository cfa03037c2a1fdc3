# With this, /v2 gives tensors straight to the network: bright ink on black, from 0 to 1.
tensorSignature:
  inputs:
    - {name: image, datatype: FP32, shape: [-1, 1, 28, 28]}
  outputs:
    - {name: output_0, datatype: FP32, shape: [-1, 10]}
