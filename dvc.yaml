# pteline's six stages, for `dvc repro`. They share the content store with `pteline run`; outputs/ holds copies.
stages:
  calibrate:
    cmd: pteline stage calibrate configs/smollm2-135m.yaml --out outputs
    # DVC cannot see the hub, pteline's code or library versions. This stage puts them in the fingerprint on every
    # repro, which takes seconds when nothing has changed.
    always_changed: true
    params:
      - configs/smollm2-135m.yaml:
    outs:
      - outputs/calibrate
      - outputs/fingerprint.json
  quantize:
    cmd: pteline stage quantize configs/smollm2-135m.yaml --out outputs
    deps:
      - outputs/fingerprint.json
      - outputs/calibrate
    params:
      - configs/smollm2-135m.yaml:
    outs:
      - outputs/quantize
  shard:
    cmd: pteline stage shard configs/smollm2-135m.yaml --out outputs
    deps:
      - outputs/fingerprint.json
      - outputs/quantize
    params:
      - configs/smollm2-135m.yaml:
    outs:
      - outputs/shard
  lower:
    cmd: pteline stage lower configs/smollm2-135m.yaml --out outputs
    deps:
      - outputs/fingerprint.json
      - outputs/shard
    params:
      - configs/smollm2-135m.yaml:
    outs:
      - outputs/lower
  validate:
    cmd: pteline stage validate configs/smollm2-135m.yaml --out outputs
    deps:
      - outputs/fingerprint.json
      - outputs/lower
    params:
      - configs/smollm2-135m.yaml:
    outs:
      - outputs/validate
    metrics:
      - outputs/metrics.json:
          cache: false
    plots:
      - outputs/plots/error: {cache: false, x: block, y: error, title: Error after each block}
      - outputs/plots/bytes: {cache: false, x: block, y: mb, title: Size of each block}
      - outputs/plots/size: {cache: false, x: mb, y: estimated_kl, title: Size against KL}
  publish:
    cmd: pteline stage publish configs/smollm2-135m.yaml --out outputs
    deps:
      - outputs/fingerprint.json
      - outputs/validate
    params:
      - configs/smollm2-135m.yaml:
    outs:
      - outputs/publish
