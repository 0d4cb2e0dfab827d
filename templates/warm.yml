# Tells Stoker that a training job is coming, so that its node boots while the pipeline builds.
# See docs/gitlab.md.
spec:
  inputs:
    kind: {regex: "^[a-z0-9_-]+$", description: "The coming job's kind, such as `rl`."}
    in: {default: 0s, description: "How long until it comes, such as `8m`, up to `2h`."}
    for: {default: 15m, description: "How long from then its node is kept, up to `1h`."}
    nodes: {type: number, default: 1, description: How many nodes.}
    image: {default: "", description: "Its image, if that is not the kind's."}
    gpu-memory: {default: "", description: "The size of card that it needs, such as `48GB`."}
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
    GIT_STRATEGY: none
    STOKER_INPUT_URL: "$[[ inputs.url ]]"
    STOKER_INPUT_KIND: "$[[ inputs.kind ]]"
    STOKER_INPUT_IN: "$[[ inputs.in ]]"
    STOKER_INPUT_FOR: "$[[ inputs.for ]]"
    STOKER_INPUT_NODES: "$[[ inputs.nodes ]]"
    STOKER_INPUT_IMAGE: "$[[ inputs.image ]]"
    STOKER_INPUT_GPU_MEMORY: "$[[ inputs.gpu-memory ]]"
  dependencies: []
  # A cold node only makes the training start later.
  allow_failure: true
  before_script:
    - export STOKER_URL="${STOKER_INPUT_URL:?give the url input, or set the variable STOKER_URL}"

"$[[ inputs.job-name ]]":
  extends: ".$[[ inputs.job-name ]]-base"
  stage: $[[ inputs.stage ]]
  script:
    - >-
      stoker warm "$STOKER_INPUT_KIND" "--in=$STOKER_INPUT_IN" "--for=$STOKER_INPUT_FOR"
      "--nodes=$STOKER_INPUT_NODES" ${STOKER_INPUT_IMAGE:+"--image=$STOKER_INPUT_IMAGE"}
      ${STOKER_INPUT_GPU_MEMORY:+"--gpu-memory=$STOKER_INPUT_GPU_MEMORY"}

"$[[ inputs.job-name ]]-withdraw":
  extends: ".$[[ inputs.job-name ]]-base"
  stage: .post
  when: on_failure
  script:
    # It is gone already if the training job has come.
    - stoker warm --cancel "$STOKER_INPUT_KIND" 2>/dev/null || [ $? = 123 ]
