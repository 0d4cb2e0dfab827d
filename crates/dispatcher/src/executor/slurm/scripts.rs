//! The shell that submits a job. It is made from the public record and the attempt's token alone.

use oci_client::Reference;
use stoker_common::config::{Launcher, Slurm};
use stoker_common::protocol::setting;
use stoker_common::sandbox::{self, Sandbox};
use stoker_common::{AttemptId, Duration, Gpus};
use stoker_planner::{Fault, FaultKind};

use crate::clients::registry::DOCKER_HUB;
use crate::executor::folders;
use crate::executor::pool::{Launch, PoolContext, exports, quoted};

/// What Slurm's time limit has beyond a job's own, for its worker to deliver in.
const MARGIN: Duration = Duration::minutes(5);
/// Enroot goes by these, or else by the image's. Slurm decides which of the GPUs a job may use.
const WITH_DRIVER: &str =
    "NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility,video,graphics";
const WITHOUT_DRIVER: &str = "NVIDIA_VISIBLE_DEVICES=void";

pub(super) struct Scripts {
    pub(super) pool: PoolContext,
    pub(super) slurm: Slurm,
}

impl Scripts {
    /// What follows an attempt's id, or `warm`, in a job's name.
    pub(super) fn suffix(&self) -> String {
        format!(".{}.{}", self.pool.name, self.pool.instance)
    }

    /// It has a folder for each attempt that has not been cleaned up after.
    pub(super) fn attempts_dir(&self) -> String {
        let PoolContext { settings, instance, name, .. } = &self.pool;
        let shared = settings.shared_dir.as_deref().unwrap_or_default().trim_end_matches('/');
        format!("{shared}/attempts/{instance}.{name}")
    }

    pub(super) fn dir_of(&self, attempt: AttemptId) -> String {
        format!("{}/{}", self.attempts_dir(), attempt.at(0))
    }

    pub(super) fn result_of(&self, attempt: AttemptId) -> String {
        format!("{}/result{}", self.dir_of(attempt), attempt.suffix())
    }

    fn sbatch(&self, name: &str, gpus: Gpus, options: &[String]) -> String {
        let Slurm { partition, gres, options: more, .. } = &self.slurm;
        let mut words = vec![
            format!("--job-name=stoker-{name}{}", self.suffix()),
            format!("--partition={partition}"),
            "--no-requeue".to_owned(),
        ];
        if gpus.is_fraction() {
            let kind = gres.find(':').map_or("", |colon| &gres[colon..]);
            words.push(format!("--gres=shard{kind}:{}", gpus.slices(self.pool.settings.slices())));
        } else if gpus > 0 {
            words.push(format!("--gres={gres}:{gpus}"));
        }
        format!("sbatch {}", quoted(words.iter().chain(options).chain(more)))
    }

    pub(super) fn submit(
        &self,
        launch: &Launch,
        sandbox: Option<Sandbox>,
    ) -> Result<String, Fault> {
        let Launch { attempt, job, terms, .. } = launch;
        let (dir, takes) = (self.dir_of(*attempt), launch.resources());
        let cpus = (takes.cpus.0 / 1000).max(1);
        let limit = self.pool.settings.start_timeout
            + job.limits.timeout
            + job.limits.keep_on_failure.unwrap_or_default()
            + terms.grace
            + terms.saving
            + MARGIN;
        let ranks = job.needs.ranks();
        let options = [
            format!("--nodes={ranks}"),
            format!("--ntasks={ranks}"),
            format!("--cpus-per-task={cpus}"),
            format!("--mem={}M", (takes.memory.0 >> 20).max(1)),
            format!("--time={}", limit.millis().div_ceil(60_000)),
            format!("--chdir={dir}"),
            format!("--output={dir}/log"),
        ];
        let sbatch = self.sbatch(&attempt.to_string(), takes.gpus, &options);
        let write = |name: &str, text| format!("printf %s {} >{dir}/{name}\n", quoted([text]));
        let (mut writes, mut flags) = (String::new(), String::new());
        if let Some(sandbox) = sandbox {
            let json = serde_json::to_string(&sandbox);
            writes =
                write("sandbox", json.map_err(|it| FaultKind::Refused.because(it.to_string()))?);
            flags = format!(" {} {dir}/sandbox", sandbox::FLAG);
        }
        let script = if ranks > 1 {
            for rank in 0..ranks {
                writes += &write(&format!("rank-{rank}"), self.job(launch, rank, &flags)?);
            }
            // A task fails only if its worker could not say so, and the others would wait for it.
            format!(
                "#!/bin/sh\ntrap : TERM\nsrun --cpus-per-task={cpus} --kill-on-bad-exit --wait=0 \
                 sh -c 'exec sh {dir}/rank-$SLURM_PROCID'\n"
            )
        } else {
            self.job(launch, 0, &flags)?
        };
        writes += &write("job", script);
        let check = if takes.gpus.is_fraction() { self.check_shards() } else { String::new() };
        Ok(format!("{check}mkdir -p {dir}\n{writes}{sbatch} {dir}/job"))
    }

    /// Slurm 22.05 gives a whole-GPU job a card whose shards are in use, unless it tells its cards apart.
    pub(super) fn check_shards(&self) -> String {
        format!(
            "if sinfo --noheader --partition={} --format=%G | grep shard | grep -qE '(^|,)gpu:[0-9]+(,|$)'; then
echo 'Invalid gres for sharing: give the GPUs a Type or Cores in gres.conf' >&2; exit 1
fi\n",
            self.slurm.partition
        )
    }

    /// A second worker never runs the command. It kills what the first has left, and delivers.
    fn job(&self, launch: &Launch, rank: u32, flags: &str) -> Result<String, Fault> {
        let (dir, gpus) = (self.dir_of(launch.attempt), launch.resources().gpus);
        let mut variables = self.pool.variables(launch, rank);
        variables.push((setting::RESULT_FILE, self.result_of(launch.attempt.at(rank))));
        variables.extend((gpus == 0).then(|| ("CUDA_VISIBLE_DEVICES", String::new())));
        let mut made = folders::of(&self.pool.settings, &launch.job).to_vec();
        made.extend(folders::shared_resumed(&self.pool.settings, &launch.job));
        let (mut binds, mut unpack) = (vec![format!("{dir}:{dir}")], String::new());
        // That is done outside the job's container and sandbox, in which the folder is read-only.
        if let Some((folder, id)) = folders::shared_environment(&self.pool.settings, &launch.job) {
            variables.push((setting::PACKAGES, format!("{folder}/{id}")));
            binds.push(format!("{folder}:{folder}:ro"));
            made.push(folder);
            unpack = format!("{} unpack\n", self.slurm.worker);
        }
        let launcher = match self.slurm.launcher {
            Launcher::None => String::new(),
            _ => {
                binds.extend(self.pool.binds(&launch.job)?);
                let image = launch.image(&self.pool.settings)?;
                let refuse = |error| FaultKind::Refused.because(format!("its image: {error}"));
                let launcher = self.launcher(&image.parse().map_err(refuse)?, &binds, gpus > 0);
                // Pyxis is a step of its own, within the one that has started this rank.
                let here = " srun --overlap --nodes=1 --ntasks=1 --nodelist=\"$SLURMD_NODENAME\" ";
                if launch.job.needs.ranks() > 1 {
                    launcher.replacen(" srun ", here, 1)
                } else {
                    launcher
                }
            }
        };
        // Since Slurm 22.05, `srun` no longer takes this from its job.
        let cpus = (launch.resources().cpus.0 / 1000).max(1);
        variables.push(("SRUN_CPUS_PER_TASK", cpus.to_string()));
        let (own_dir, own_gpus, worker) = (setting::DIR, setting::GPUS, &self.slurm.worker);
        Ok(format!(
            r#"#!/bin/sh
[ -x {worker} ] || {{ echo "its node has no {worker}; install it, or set slurm.worker"; exit 1; }}
mkdir -p {} || exit
{}{}export {own_dir}="$scratch/attempt" {own_gpus}="$CUDA_VISIBLE_DEVICES"
{unpack}work() {{ {launcher}{worker} run{flags}; }}
work || work
"#,
            quoted(made),
            self.prologue(),
            exports(&variables)
        ))
    }

    /// The shell outlasts a SIGTERM, to clean up once the worker has dealt with its own.
    fn prologue(&self) -> String {
        format!(
            r#"scratch=$(mktemp -d {}/stoker-XXXXXXXX) && cd "$scratch" || exit
trap 'cd / && rm -rf "$scratch"' EXIT
trap : TERM
"#,
            self.slurm.scratch.trim_end_matches('/')
        )
    }

    /// What goes before a program for it to run in `image`.
    fn launcher(&self, image: &Reference, binds: &[String], has_gpus: bool) -> String {
        let worker = format!("{0}:{0}:ro", self.slurm.worker);
        let binds = quoted([[&[worker], binds].concat().join(",")]);
        let (host, path) = (image.registry(), image.repository());
        let version = image.digest().or(image.tag()).unwrap_or_default();
        if self.slurm.launcher == Launcher::Pyxis {
            let host = if host == DOCKER_HUB { String::new() } else { format!("{host}#") };
            // Every Enroot takes a digest in the tag's place, and only version 4 one after `@`.
            let image = quoted([format!("--container-image=docker://{host}{path}:{version}")]);
            let driver = if has_gpus { WITH_DRIVER } else { WITHOUT_DRIVER };
            return format!(
                "{driver} srun {image} --container-writable --container-remap-root \
                 --no-container-mount-home --container-mounts=\"$scratch:$scratch\",{binds} "
            );
        }
        let mark = if image.digest().is_some() { '@' } else { ':' };
        let registry = self.pool.config.registries.get(host);
        let flags =
            [(has_gpus, "--nv "), (registry.is_some_and(|it| it.plain_http), "--no-https ")];
        let flags: String = flags.into_iter().filter(|it| it.0).map(|it| it.1).collect();
        format!(
            "apptainer --quiet exec --no-eval --writable-tmpfs --no-mount=cwd --home=\"$scratch\" \
             --pwd=\"$scratch\" {flags}--bind={binds} {} ",
            quoted([format!("docker://{host}/{path}{mark}{version}")])
        )
    }

    /// A job that needs no rights beyond any user's: Slurm wakes nodes for it, and starts their idle
    /// time anew. It gives way to real ones, and pulls `images` as it passes.
    pub(super) fn wake(&self, (nodes, gpus): (u32, Gpus), images: &[String]) -> String {
        let pull = |image: Reference| {
            let (launcher, worker) = (self.launcher(&image, &[], false), &self.slurm.worker);
            let pull = format!("{launcher}{worker} --version\n");
            match self.slurm.launcher {
                // It is `srun` already, and the other nodes have no such folder.
                Launcher::Pyxis => pull.replace("\"$scratch:$scratch\",", ""),
                _ => format!("srun sh -c {}\n", quoted([self.prologue() + &pull])),
            }
        };
        let pulls: String = images.iter().filter_map(|it| it.parse().ok()).map(pull).collect();
        let options = [
            format!("--nodes=1-{nodes}"),
            "--ntasks-per-node=1".to_owned(),
            format!("--mem={}M", (self.pool.settings.usable().memory.0 >> 23).max(1)),
            format!("--time={}", self.pool.settings.start_timeout.millis().div_ceil(60_000)),
            "--nice=10000".to_owned(),
            "--chdir=/".to_owned(),
            "--output=/dev/null".to_owned(),
            format!("--wrap={pulls}true"),
        ];
        self.sbatch("warm", gpus, &options)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::executor::pool::tests::launch_in;

    fn for_pyxis() -> (Scripts, Launch) {
        let (pool, launch) = launch_in(
            "executor: slurm, slots: 2, node: {gpus: 4, gpu_memory: 24GB, cpus: 48, memory: 192Gi},
             slurm: {partition: l4, launcher: pyxis, options: [--account=m l]}",
        );
        (Scripts { slurm: pool.settings.slurm.clone().unwrap(), pool }, launch)
    }

    /// Runs the launcher with a stand-in for Pyxis and Enroot 3. It prints the manifest that they
    /// would fetch, and whether the container would have CUDA, in an image that sets `variables`.
    fn as_enroot_would(image: &str, variables: &str, has_gpus: bool) -> String {
        let srun = format!(
            r#"srun() {{
            [[ $1 =~ =docker://(([^#]+)#)?([a-z0-9/._-]+)(:([[:alnum:]._:-]+))?$ ]] || exit
            printf %s "${{BASH_REMATCH[2]:-hub}}/${{BASH_REMATCH[3]}} ${{BASH_REMATCH[5]:-latest}}"
            for it in {variables}; do [[ -v ${{it%=*}} ]] || declare "$it"; done
            [[ ${{NVIDIA_VISIBLE_DEVICES:-void}} = void ]] ||
                [[ $NVIDIA_DRIVER_CAPABILITIES != *compute* ]] || printf ' with CUDA'
            }}"#
        );
        let script =
            format!("{srun}\n{}", for_pyxis().0.launcher(&image.parse().unwrap(), &[], has_gpus));
        let said = std::process::Command::new("bash").env_clear().args(["-c", &script]).output();
        String::from_utf8(said.unwrap().stdout).unwrap()
    }

    #[test]
    fn enroot_is_given_an_image_s_digest() {
        let whole = |text: &str| text.replace("00ff", &"00ff".repeat(16));
        for (image, manifest) in [
            ("r.pkg.dev/ml/train:1@sha256:00ff", "r.pkg.dev/ml/train sha256:00ff"),
            ("a.b:5000/c@sha256:00ff", "a.b:5000/c sha256:00ff"),
            ("docker.io/library/python:3.12", "hub/library/python 3.12"),
            ("index.docker.io/ml/train", "hub/ml/train latest"),
        ] {
            assert_eq!(as_enroot_would(&whole(image), "", false), whole(manifest));
        }
    }

    #[test]
    fn under_enroot_a_job_has_cuda_if_it_has_gpus_whatever_its_image_asks_for() {
        let cuda = "NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility";
        assert_eq!(as_enroot_would("python:3.12", "", true), "hub/library/python 3.12 with CUDA");
        assert_eq!(as_enroot_would("nvidia/cuda:12", cuda, false), "hub/nvidia/cuda 12");
    }

    #[test]
    fn apptainer_is_given_a_digest_or_else_a_tag() {
        let (mut scripts, launch) = for_pyxis();
        scripts.slurm.launcher = Launcher::Apptainer;
        let source = |image: &str| {
            let line = scripts.launcher(&image.parse().unwrap(), &[], false);
            line.split_whitespace().last().unwrap().to_owned()
        };
        assert_eq!(source("python:3.12"), "docker://docker.io/library/python:3.12");
        let digest = launch.job.image_digest.as_ref().unwrap();
        assert_eq!(
            source(&launch.image(&scripts.pool.settings).unwrap()),
            format!("docker://r.pkg.dev/ml/train@{digest}")
        );
    }

    #[test]
    fn what_is_submitted_for_pyxis() {
        let (scripts, launch) = for_pyxis();
        let submit = scripts.submit(&launch, None).unwrap();
        assert!(!submit.contains("hunter2"));
        let wake = scripts.wake(
            (2, Gpus::whole(1)),
            &["ubuntu:24.04".into(), format!("a.b:5000/c@sha256:{:064}", 0)],
        );
        insta::assert_snapshot!(format!("{submit}\n\n{wake}"));
    }
}
