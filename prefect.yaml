# Deployments for a process work pool, on workers that have tensorprep installed. First point
# `prefect` at a server, as with the `export` lines that `tensorprep ui` prints. Then:
#
#   export TENSORPREP_SOURCE=/data/photos    # a data folder, a data file or a pipeline file
#   export TENSORPREP_STORE=/data/store      # both paths must be absolute
#   prefect work-pool create tensorprep --type process
#   prefect deploy --all
#   prefect worker start --pool tensorprep
name: tensorprep

# The code is installed, so there is nothing to fetch, and any folder will do to start in.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: /

definitions:
  work_pool: &work_pool
    name: tensorprep
  # A run that falls due while another is going is dropped, so that runs never pile up.
  one_at_a_time: &one_at_a_time
    limit: 1
    collision_strategy: CANCEL_NEW

deployments:
  - name: nightly
    entrypoint: tensorprep.flows.flow.preprocess
    parameters:
      target: "{{ $TENSORPREP_SOURCE }}"
      store: "{{ $TENSORPREP_STORE }}"
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    concurrency_limit: *one_at_a_time
    work_pool: *work_pool

  - name: weekly
    entrypoint: tensorprep.flows.gc_flow.gc
    parameters:
      store: "{{ $TENSORPREP_STORE }}"
    schedules:
      - cron: "0 5 * * 0"
        timezone: UTC
    concurrency_limit: *one_at_a_time
    work_pool: *work_pool
