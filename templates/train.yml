# Trains on a GPU through Stoker, from a job on any runner. See docs/concepts/gitlab.md.
spec:
  inputs:
    job-name: {default: train, description: The name of the CI job.}
    stage: {default: test, description: Its stage.}
    timeout: {default: 6h, description: "How long the CI job may take, with any wait for a GPU."}
    url: {default: $STOKER_URL, description: "The dispatcher's `public_url`."}
    stoker-image: {default: $STOKER_IMAGE, description: An image that has `stoker` and a shell.}
    file: {default: "", description: A job file. The inputs below override its fields.}
    command: {default: "", description: "What to run, in `sh -e`. It has only the variables of `env`."}
    model: {default: "", description: "The model, such as `ppo`."}
    kind: {default: "", description: "The kind of job, such as `rl`, instead of `model`."}
    image: {default: "", description: "The image to train in, instead of the kind's."}
    gpus: {type: number, default: 0, description: "Whole GPUs, or a part of one. With 0, the file or the pool decides."}
    nodes: {type: number, default: 0, description: "How many nodes run the command together, each with `gpus`."}
    gpu-memory: {default: "", description: "The size of card needed, such as `24GB`."}
    priority: {default: "", description: "A number, `low`, `normal` or `high`."}
    workdir: {default: "", description: "The folder to send. With no `file`, the repository."}
    packages: {default: "", description: "A file such as `requirements.txt`, or a package on each line."}
    setup: {default: "", description: A command to run first.}
    seeds: {type: number, default: 0, description: "How many runs to judge together, each with its `SEED`."}
    matrix: {default: "", description: "A line such as `LR=1e-3,3e-4` or `LR=log_uniform(1e-5,1e-2)` for each variable."}
    trials: {type: number, default: 0, description: "How many settings a search draws from `matrix`."}
    parallel: {type: number, default: 0, description: The most jobs of the sweep that run at once.}
    rank: {default: "", description: "What orders the sweep, such as `max mean(reward, 20)`."}
    stop-early: {type: boolean, default: false, description: Whether to stop the trials that fall behind.}
    baseline: {default: "", description: "The branch to compare with, instead of the default branch."}
    # The items of these four have commas or new lines between them.
    env: {default: "", description: "The names of CI variables to pass on."}
    secrets: {default: "", description: "Stoker secrets to ask for."}
    gates: {default: "", description: "Conditions such as `reward >= 195` or `reward >= baseline`."}
    outputs: {default: "", description: "Globs of the files to bring back."}
    download: {default: outputs, description: The folder that they become artifacts in.}
    supersede:
      type: boolean
      default: false
      description: Whether a newer pipeline's run cancels this ref's older one.
---
"$[[ inputs.job-name ]]":
  stage: $[[ inputs.stage ]]
  # A default `before_script` is written for another image.
  inherit: {default: [tags, interruptible]}
  timeout: $[[ inputs.timeout ]]
  image: {name: "$[[ inputs.stoker-image ]]", entrypoint: [""]}
  id_tokens:
    STOKER_TOKEN: {aud: "$[[ inputs.url ]]"}
  # Inputs reach the script as variables, so that none is ever read as shell.
  variables:
    STOKER_INPUT_URL: "$[[ inputs.url ]]"
    STOKER_INPUT_FILE: "$[[ inputs.file ]]"
    STOKER_INPUT_COMMAND: {value: "$[[ inputs.command ]]", expand: false}
    STOKER_INPUT_SETUP: {value: "$[[ inputs.setup ]]", expand: false}
    STOKER_INPUT_PACKAGES: {value: "$[[ inputs.packages ]]", expand: false}
    STOKER_INPUT_MODEL: "$[[ inputs.model ]]"
    STOKER_INPUT_KIND: "$[[ inputs.kind ]]"
    STOKER_INPUT_IMAGE: "$[[ inputs.image ]]"
    STOKER_INPUT_GPUS: "$[[ inputs.gpus ]]"
    STOKER_INPUT_NODES: "$[[ inputs.nodes ]]"
    STOKER_INPUT_GPU_MEMORY: "$[[ inputs.gpu-memory ]]"
    STOKER_INPUT_PRIORITY: "$[[ inputs.priority ]]"
    STOKER_INPUT_WORKDIR: "$[[ inputs.workdir ]]"
    STOKER_INPUT_SEEDS: "$[[ inputs.seeds ]]"
    STOKER_INPUT_MATRIX: "$[[ inputs.matrix ]]"
    STOKER_INPUT_TRIALS: "$[[ inputs.trials ]]"
    STOKER_INPUT_PARALLEL: "$[[ inputs.parallel ]]"
    STOKER_INPUT_RANK: "$[[ inputs.rank ]]"
    STOKER_INPUT_STOP_EARLY: "stop-early=$[[ inputs.stop-early ]]"
    STOKER_INPUT_BASELINE: "$[[ inputs.baseline ]]"
    STOKER_INPUT_ENV: "$[[ inputs.env ]]"
    STOKER_INPUT_SECRETS: "$[[ inputs.secrets ]]"
    STOKER_INPUT_GATES: "$[[ inputs.gates ]]"
    STOKER_INPUT_OUTPUTS: "$[[ inputs.outputs ]]"
    STOKER_INPUT_DOWNLOAD: "$[[ inputs.download ]]"
    STOKER_INPUT_SUPERSEDE: "supersede=$[[ inputs.supersede ]]"
  script:
    - |
      # stoker run
      export STOKER_URL="${STOKER_INPUT_URL:?give the url input, or set the variable STOKER_URL}"
      set -- --reports=stoker-reports "--download=$STOKER_INPUT_DOWNLOAD"
      if [ -n "$STOKER_INPUT_FILE" ]; then
        set -- "$@" "$STOKER_INPUT_FILE"
      else
        set -- "$@" "--name=$CI_JOB_NAME"
        STOKER_INPUT_WORKDIR=${STOKER_INPUT_WORKDIR:-.}
      fi
      for field in "gpus=$STOKER_INPUT_GPUS" "nodes=$STOKER_INPUT_NODES" "seeds=$STOKER_INPUT_SEEDS" \
        "trials=$STOKER_INPUT_TRIALS" "parallel=$STOKER_INPUT_PARALLEL"; do
        [ "${field#*=}" = 0 ] || set -- "$@" "--$field"
      done
      for field in "model=$STOKER_INPUT_MODEL" "kind=$STOKER_INPUT_KIND" \
        "image=$STOKER_INPUT_IMAGE" "gpu-memory=$STOKER_INPUT_GPU_MEMORY" \
        "priority=$STOKER_INPUT_PRIORITY" "workdir=$STOKER_INPUT_WORKDIR" \
        "packages=$STOKER_INPUT_PACKAGES" "setup=$STOKER_INPUT_SETUP" \
        "gate=$STOKER_INPUT_GATES" "rank=$STOKER_INPUT_RANK" "baseline=$STOKER_INPUT_BASELINE"; do
        [ -z "${field#*=}" ] || set -- "$@" "--$field"
      done
      for field in "env=$STOKER_INPUT_ENV" "secret=$STOKER_INPUT_SECRETS" \
        "outputs=$STOKER_INPUT_OUTPUTS" "matrix=$STOKER_INPUT_MATRIX"; do
        items=${field#*=}
        [ "${field%%=*}" = matrix ] || items=$(printf '%s\n' "$items" | tr , '\n')
        while read -r item; do
          [ -z "$item" ] || set -- "$@" "--${field%%=*}=$item"
        done <<END
      $items
      END
      done
      [ "$STOKER_INPUT_STOP_EARLY" != stop-early=true ] || set -- "$@" --stop-early
      [ "$STOKER_INPUT_SUPERSEDE" != supersede=true ] ||
        set -- "$@" "--group=$CI_PROJECT_ID:$CI_COMMIT_REF_NAME:$CI_JOB_NAME"
      [ -z "$STOKER_INPUT_COMMAND" ] || set -- "$@" -- sh -ec "$STOKER_INPUT_COMMAND"
      # Some runners signal only the script's own process when a job is cancelled.
      exec stoker run "$@"
  artifacts:
    when: always
    paths: ["$[[ inputs.download ]]", stoker-reports/report.md]
    reports:
      dotenv: stoker-reports/result.env
      junit: stoker-reports/junit.xml
      metrics: stoker-reports/metrics.txt
