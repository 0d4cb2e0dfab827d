# Tells Stoker that a training job is coming, so that its node boots while the pipeline builds.
# See docs/concepts/gitlab.md.
spec:
  inputs:
    kind: {regex: "^[a-z0-9_-]+$", description: "The coming job's kind, such as `rl`."}
    in: {default: 0s, description: "How long until it comes, such as `8m`, up to `2h`."}
    for: {default: 15m, description: "How long from then its node is kept, up to `1h`."}
    nodes: {type: number, default: 1, description: How many nodes.}
    image: {default: "", description: "Its image, if that is not the kind's."}
    gpu-memory: {default: "", description: "The size of card that it needs, such as `48GB`."}
    packages: {default: "", description: "Its `packages`, which are then built and pulled too."}
    workdir: {default: "", description: "Its `workdir`. With `packages`, by default the repository."}
    # The items of these two have commas or new lines between them.
    env: {default: "", description: "The names of the CI variables that steer that build."}
    secrets: {default: "", description: "The Stoker secrets that it needs."}
    job-name: {default: warm, description: The name of the CI job.}
    stage: {default: .pre, description: Its stage.}
    url: {default: $STOKER_URL, description: "The dispatcher's `public_url`."}
    stoker-image: {default: $STOKER_IMAGE, description: An image that has `stoker` and a shell.}
---
".$[[ inputs.job-name ]]-base":
  # A default `before_script` is written for another image.
  inherit: {default: [tags, interruptible]}
  image: {name: "$[[ inputs.stoker-image ]]", entrypoint: [""]}
  id_tokens:
    STOKER_TOKEN: {aud: "$[[ inputs.url ]]"}
  variables:
    STOKER_INPUT_URL: "$[[ inputs.url ]]"
    STOKER_INPUT_KIND: "$[[ inputs.kind ]]"
    STOKER_INPUT_IN: "$[[ inputs.in ]]"
    STOKER_INPUT_FOR: "$[[ inputs.for ]]"
    STOKER_INPUT_NODES: "$[[ inputs.nodes ]]"
    STOKER_INPUT_IMAGE: "$[[ inputs.image ]]"
    STOKER_INPUT_GPU_MEMORY: "$[[ inputs.gpu-memory ]]"
    STOKER_INPUT_PACKAGES: {value: "$[[ inputs.packages ]]", expand: false}
    STOKER_INPUT_WORKDIR: "$[[ inputs.workdir ]]"
    STOKER_INPUT_ENV: "$[[ inputs.env ]]"
    STOKER_INPUT_SECRETS: "$[[ inputs.secrets ]]"
  dependencies: []
  # A cold node only makes the training start later.
  allow_failure: true
  before_script:
    - export STOKER_URL="${STOKER_INPUT_URL:?give the url input, or set the variable STOKER_URL}"

"$[[ inputs.job-name ]]":
  extends: ".$[[ inputs.job-name ]]-base"
  stage: $[[ inputs.stage ]]
  script:
    - |
      # stoker warm
      set -f -- "--in=$STOKER_INPUT_IN" "--for=$STOKER_INPUT_FOR" "--nodes=$STOKER_INPUT_NODES"
      [ -z "$STOKER_INPUT_PACKAGES" ] || STOKER_INPUT_WORKDIR=${STOKER_INPUT_WORKDIR:-.}
      for field in "image=$STOKER_INPUT_IMAGE" "gpu-memory=$STOKER_INPUT_GPU_MEMORY" \
        "packages=$STOKER_INPUT_PACKAGES" "workdir=$STOKER_INPUT_WORKDIR"; do
        [ -z "${field#*=}" ] || set -- "$@" "--$field"
      done
      for field in "env=$STOKER_INPUT_ENV" "secret=$STOKER_INPUT_SECRETS"; do
        for name in $(printf %s "${field#*=}" | tr , ' '); do
          set -- "$@" "--${field%%=*}=$name"
        done
      done
      stoker warm "$STOKER_INPUT_KIND" "$@"

"$[[ inputs.job-name ]]-withdraw":
  extends: ".$[[ inputs.job-name ]]-base"
  stage: .post
  when: on_failure
  variables: {GIT_STRATEGY: none}
  script:
    # It is gone already if the training job has come.
    - stoker warm --cancel "$STOKER_INPUT_KIND" 2>/dev/null || [ $? = 123 ]
