//! The script that a TPU VM runs as root when it boots.

use std::collections::BTreeSet;

use stoker_common::config::Tpu;
use stoker_common::protocol::{self, setting};
use stoker_planner::Fault;

use crate::executor::pool::{Launch, PoolContext, exports, quoted};

/// It runs again after a reboot, and the worker again after a crash. A worker that finds its folder
/// used never runs the command, and delivers what there is. Nobody can see a VM's logs once it has
/// gone, so a failure's last words are sent to the dispatcher.
pub(super) fn script(pool: &PoolContext, tpu: &Tpu, launch: &Launch) -> Result<String, Fault> {
    let (image, attempt) = (launch.image(&pool.settings)?, launch.attempt);
    let mut variables = pool.variables(launch, 0);
    variables.push((setting::DIR, "/.stoker/attempt".to_owned()));
    let volume = format!("--volume=stoker-{attempt}:/.stoker");

    let hosts = [&image, &tpu.worker_image].map(|it| it.split('/').next().unwrap_or_default());
    let is_google_s = |host: &&str| {
        *host == "gcr.io" || [".pkg.dev", ".gcr.io"].iter().any(|end| host.ends_with(end))
    };
    let hosts: BTreeSet<_> = hosts.into_iter().filter(is_google_s).collect();
    let sign_in = |host| quoted(["gcloud", "auth", "configure-docker", "--quiet", host]);
    let mut steps: Vec<_> = hosts.into_iter().map(sign_in).collect();
    steps.extend(tpu.bootstrap.iter().map(|script| quoted(["bash", "-ec", script])));
    steps.push(format!(
        "docker run --rm --user=0 --network=none {volume} --entrypoint=/stoker-worker {} install \
         /.stoker/stoker-worker",
        quoted([&tpu.worker_image])
    ));
    // That is how Google says to reach the chips, and JAX asks the metadata server which they are.
    let mut run =
        ["docker", "run", "--privileged", "--network=host", &volume].map(String::from).to_vec();
    run.extend(pool.docker_options(launch)?);
    run.extend(variables.iter().map(|(name, _)| format!("--env={name}")));
    run.extend(["--entrypoint=/.stoker/stoker-worker".to_owned(), image, "run".to_owned()]);

    let (steps, run, exports) = (steps.join(" &&\n  "), quoted(run), exports(&variables));
    let (url, ca, token) = (setting::URL, setting::CA, setting::TOKEN);
    let (prefix, header) = (protocol::PREFIX, protocol::WORKER_HEADER);
    Ok(format!(
        r#"#!/bin/bash
{exports}export HOME=${{HOME:-/root}}
log=$(mktemp)
work() {{ {run}; }}
{{
  {steps} &&
  {{ work || work; }}
}} >"$log" 2>&1 && exit
tail -c 2000 "$log" | curl --silent --retry 5 --max-time 30 --data-binary @- \
  ${{{ca}:+--cacert /dev/fd/3}} --header '{header}: startup' --header @/dev/fd/4 \
  "${url}{prefix}/{attempt}/false-start" 3<<<"${ca}" 4<<<"Authorization: Bearer ${token}"
"#
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::executor::pool::tests::launch_in;

    #[test]
    fn what_a_tpu_vm_runs() {
        let (pool, launch) = launch_in(
            "executor: tpu, slots: 1, node: {cpus: 44, memory: 176Gi},
             tpu: {project: p, zones: [z], accelerator_type: v6e-1, runtime_version: v, service_account: a, key: {env: K},
                   worker_image: 'gcr.io/p/worker:1', bootstrap: \"gcsfuse 'ours' /shared\"}",
        );
        let script = script(&pool, pool.settings.tpu.as_ref().unwrap(), &launch).unwrap();
        assert!(!script.contains("hunter2"));
        insta::assert_snapshot!(script);
    }
}
