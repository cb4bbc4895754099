# pteline's six stages, for `dvc repro`. They share the content store with `pteline run`; outputs/ holds copies.
stages:
  # Writes what each stage uses of the config, so that a stage runs again only when its own keys change.
  plan:
    cmd: pteline plan configs/smollm2-135m.yaml --out outputs
    always_changed: true  # DVC cannot see where the checkpoint or the data comes from
    params:
      - configs/smollm2-135m.yaml:
    outs:
      - outputs/keys:
          cache: false
  calibrate:
    cmd: pteline stage calibrate configs/smollm2-135m.yaml --out outputs
    deps:
      - outputs/keys/calibrate.json
    outs:
      - outputs/calibrate
  quantize:
    cmd: pteline stage quantize configs/smollm2-135m.yaml --out outputs
    deps:
      - outputs/keys/quantize.json
      - outputs/calibrate/statistics
    outs:
      - outputs/quantize
  shard:
    cmd: pteline stage shard configs/smollm2-135m.yaml --out outputs
    deps:
      - outputs/keys/shard.json
      - outputs/quantize
    outs:
      - outputs/shard
  lower:
    cmd: pteline stage lower configs/smollm2-135m.yaml --out outputs
    deps:
      - outputs/keys/lower.json
      - outputs/quantize
      - outputs/shard
    outs:
      - outputs/lower
  validate:
    cmd: pteline stage validate configs/smollm2-135m.yaml --out outputs
    deps:
      - outputs/keys/validate.json
      - outputs/calibrate
      - outputs/lower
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
    cmd: pteline stage publish configs/smollm2-135m.yaml
    deps:
      - outputs/keys/publish.json
      - outputs/validate
    params:
      - configs/smollm2-135m.yaml:
    # It has no outs: it records each bundle under bundles/, as `pteline run` does.
