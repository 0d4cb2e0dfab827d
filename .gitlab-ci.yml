# Tests Stoker, and builds its binaries, images and chart. The default branch and tags are pushed to
# the project's own registry, and a tag also makes a release. `test` and `images` need a privileged
# runner, as GitLab.com's are.
workflow:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
    - if: $CI_COMMIT_TAG =~ /^v\d/

stages: [test, build, publish]

default:
  interruptible: true

.rust:
  image: rust:1.95-bookworm
  variables:
    CARGO_HOME: $CI_PROJECT_DIR/target/cargo-home
  cache:
    key: {prefix: $CI_JOB_NAME, files: [Cargo.lock]}
    paths: [target/cargo-home/registry/cache, target/cargo-home/registry/index]

.version:
  before_script:
    - VERSION=$(sed -n 's/^appVersion:.//p' deploy/helm/stoker/Chart.yaml)
    - |
      if [ -z "$CI_COMMIT_TAG" ]; then
        VERSION=$VERSION-g$CI_COMMIT_SHORT_SHA
      elif [ "$CI_COMMIT_TAG" != "v$VERSION" ]; then
        echo "the tag must be v$VERSION, as Chart.yaml has it" && exit 1
      fi

.published:
  rules:
    - if: $CI_PIPELINE_SOURCE != "merge_request_event"

# The lab takes micromamba from here.
micromamba:
  stage: .pre
  image: {name: "mambaorg/micromamba:2", entrypoint: [""], docker: {user: root}}
  variables: {GIT_STRATEGY: none}
  script: install -D "$(command -v micromamba)" target/bin/micromamba
  artifacts: {paths: [target/bin/micromamba], expire_in: 1 day}

test:
  extends: .rust
  stage: test
  timeout: 1h
  variables: {MAMBA_ROOT_PREFIX: /var/tmp/mamba}
  script:
    - install target/bin/micromamba /usr/local/bin/
    - micromamba create --yes --quiet --prefix /opt/node --channel conda-forge nodejs=20
    - export PATH=$PATH:/opt/node/bin
    - apt-get -qq update && apt-get -qq install python3-venv procps
    - rustup component add clippy rustfmt
    # containerd's overlays cannot sit on the job container's own.
    - mount -t tmpfs -o exec,size=6g none /var/tmp
    - .ci/run

binaries:
  extends: .rust
  stage: build
  needs: []
  script: scripts/release binaries
  artifacts: {paths: [dist]}

images:
  extends: [.version, .published]
  stage: publish
  needs: [test, binaries]
  image: quay.io/buildah/stable:v1
  variables: {BUILDER: buildah, DIGESTS: dist/files/images.txt}
  script:
    - echo "$CI_REGISTRY_PASSWORD" | buildah login --username "$CI_REGISTRY_USER" --password-stdin "$CI_REGISTRY"
    # The images have the very binaries that are released.
    - deploy/images/build "$CI_REGISTRY_IMAGE" "$VERSION" --build-context build=dist
  artifacts: {paths: [dist/files]}

chart:
  extends: [.version, .published]
  stage: publish
  needs: [images]
  image: {name: "alpine/helm:4", entrypoint: [""]}
  script:
    - apk add --quiet bash coreutils
    - scripts/release chart "$VERSION" "$CI_REGISTRY_IMAGE" "$CI_PROJECT_URL/-/blob/$CI_COMMIT_SHA/docs/runbook.md"
    - echo "$CI_REGISTRY_PASSWORD" | helm registry login --username "$CI_REGISTRY_USER" --password-stdin "$CI_REGISTRY"
    - helm push "dist/files/stoker-$VERSION.tgz" "oci://$CI_REGISTRY_IMAGE/charts"
  artifacts: {paths: [dist/files]}

release:
  extends: .version
  stage: publish
  needs: [chart]
  image: buildpack-deps:bookworm-curl
  interruptible: false
  rules:
    - if: $CI_COMMIT_TAG
  script: scripts/release publish "$VERSION"
