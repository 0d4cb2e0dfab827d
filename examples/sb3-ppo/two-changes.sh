#!/usr/bin/env bash
# Trains a copy of this folder on main, and then with two changes: a harmless one, which passes, and a
# bad one, which is caught. It needs `stoker` and git, and starts a dispatcher of its own.
set -euo pipefail
scratch=$(mktemp -d)
cp -r "$(dirname "$0")" "$scratch/code"
cd "$scratch/code"

unset STOKER_URL STOKER_TOKEN
export STOKER_DATA_DIR=$scratch/data
stoker serve --local --slots 3 --listen 127.0.0.1:0 2>"$scratch/serve.log" &
trap 'kill $! && wait; rm -rf "$scratch"' EXIT
until stoker ps >/dev/null 2>&1; do kill -0 $! && sleep 0.2; done

# Commits the folder to a branch, trains it, prints the report, and exits as the gate did.
train() {
  git checkout --quiet -B "$1"
  git add --all
  git -c user.name=example -c user.email=example@example.com commit --quiet --message "$1"
  local id status=0
  id=$(stoker submit check.yaml)
  stoker wait "$id" >/dev/null 2>&1 || status=$?
  printf '\n%s\n\n' "$(stoker compare "$id")"
  return $status
}

# Gives PPO one more argument than main does.
change() {
  git checkout --quiet main
  sed -i.old "s/verbose=1,/verbose=1, $1,/" train.py && rm train.py.old
}

git init --quiet
train main

change ent_coef=0.001
train harmless

change gamma=0.5
train bad && status=0 || status=$?
[[ $status == 122 ]]
echo "The harmless change has passed, and the bad one has been caught."
