# Deployments for a work pool, in place of `pteline serve`.
name: pteline

definitions:
  work_pool: &work_pool
    name: pteline
  parameters: &parameters
    config: "configs/smollm2-135m.yaml"

# Where a worker finds the config. For workers on other machines, use prefect.deployments.steps.git_clone.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $PWD }}"

deployments:
  - name: "smollm2-135m"
    entrypoint: pteline.flows.form.export_config
    parameters: *parameters
    work_pool: *work_pool
  - name: "smollm2-135m"
    entrypoint: pteline.flows.watch.watch
    parameters: *parameters
    work_pool: *work_pool
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
    schedules:
      - cron: "0 * * * *"
