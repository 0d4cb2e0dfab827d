//! A real Slurm cluster of one or two nodes, each of whose two GPUs is a device file with nothing
//! behind it.

use std::process::Command;

use serde_json::{Value, json};

use super::lab::{contained, next_port, static_worker, tool};
use super::{Desk, Process, run_with_input, until};

pub(crate) struct Slurm {
    nodes: [Option<Process>; 2],
    daemons: Vec<Process>,
    pub(crate) desk: Desk,
}

impl Slurm {
    pub(crate) fn start() -> Self {
        let mut slurm = Self::with("", "", 1);
        slurm.boot();
        slurm
    }

    /// Each of the two nodes' GPUs is four shards too, and has those `fields` in `gres.conf`.
    pub(crate) fn pair(fields: &str) -> Self {
        let mut slurm = Self::with("", "", 2);
        let gres = slurm.desk.read("gres.conf").replace('\n', &format!(" {fields}\n"));
        slurm.desk.write("gres.conf", gres);
        slurm.nodes = [1, 2].map(|number| Some(slurm.slurmd(number)));
        until("both nodes are up", || slurm.ask("sinfo --noheader --format=%D,%t") == "2,idle\n");
        slurm
    }

    /// Its node is powered down, as ParallelCluster's are. The file `woken` says that it is wanted.
    pub(crate) fn asleep() -> Self {
        let saving = "ResumeProgram=HOME/wake SuspendProgram=/bin/true SuspendTime=600 \
                      ResumeTimeout=170 PrivateData=cloud SlurmctldParameters=power_save_interval=1,cloud_dns";
        Self::with(saving, "State=CLOUD", 1)
    }

    fn with(more: &str, state: &str, nodes: u32) -> Self {
        let desk = Desk::new();
        let home = desk.path("").display().to_string();
        let settings = format!(
            "ClusterName=test SlurmctldHost=localhost SlurmUser=root AuthType=auth/none
             CredType=cred/none SlurmctldPort={} StateSaveLocation=HOME/state
             SlurmdSpoolDir=HOME/spool-%n SlurmctldPidFile=HOME/ctld.pid SlurmdPidFile=HOME/%n.pid
             MpiDefault=none ProctrackType=proctrack/linuxproc TaskPlugin=task/none GresTypes=gpu,shard
             SelectType=select/cons_tres SelectTypeParameters=CR_CPU ReturnToService=2 KillWait=3
             SlurmdParameters=config_overrides PropagateResourceLimits=NONE
             SchedulerParameters=batch_sched_delay=0,sched_min_interval=0 {more}",
            next_port()
        );
        let shards = if nodes > 1 { ",shard:8" } else { "" };
        let node = |number| {
            let size = format!("CPUs=8 RealMemory=4096 Gres=gpu:2{shards} {state}");
            format!("NodeName=n{number} NodeAddr=127.0.0.1 Port={} {size}\n", next_port())
        };
        let lines = [
            &settings.split_whitespace().collect::<Vec<_>>().join("\n").replace("HOME", &home),
            &(1..=nodes).map(node).collect::<String>(),
            "PartitionName=gpu Nodes=ALL MaxTime=2-0\n",
        ];
        desk.write("slurm.conf", lines.join("\n"));
        desk.write("gres.conf", "Name=gpu File=/dev/random\nName=gpu File=/dev/urandom\n");
        desk.write("shared/.keep", "");
        desk.program("wake", &format!("echo $1 >{home}/woken"));
        run_with_input(Command::new("cp").arg(static_worker()).arg(&home), "").succeeded();
        let mut slurm = Self { nodes: [None, None], daemons: Vec::new(), desk };
        slurm.equip(&slurm.desk);
        slurm.daemons.push(slurm.daemon("slurmctld", "slurmctld -D"));
        until("Slurm answers", || slurm.ask("sinfo --noheader").contains("gpu"));
        slurm
    }

    fn daemon(&self, name: &str, script: &str) -> Process {
        let mut command = contained(script);
        command.env("SLURM_CONF", self.desk.path("slurm.conf")).current_dir(self.desk.path(""));
        self.desk.start(name, &mut command)
    }

    /// Makes a desk this cluster's head node.
    pub(crate) fn equip(&self, desk: &Desk) {
        let (conf, home) = (self.desk.path("slurm.conf"), self.desk.path(""));
        for program in ["sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"] {
            let script = format!("SLURM_CONF={} exec /usr/bin/{program} \"$@\"", conf.display());
            desk.program(program, &script);
        }
        desk.program("nvidia-smi", include_str!("../../../../../scripts/lab-nvidia-smi"));
        // As root it would ask for every capability, which the lab cannot grant.
        let settings = format!("APPTAINER_NO_PRIVS=1 APPTAINER_CACHEDIR={}", home.display());
        let path = format!("PATH={}:$PATH", tool("apptainer/bin"));
        desk.program("apptainer", &format!("export {path} {settings}; exec apptainer \"$@\""));
    }

    pub(crate) fn boot(&mut self) {
        self.nodes[0] = Some(self.slurmd(1));
    }

    fn slurmd(&self, number: u32) -> Process {
        // A job that is isolated cannot run the one on a desk.
        let script = "mount -t tmpfs none /usr/local
                      install -D nvidia-smi /usr/local/nvidia/bin/nvidia-smi; slurmd -D -b -N n";
        self.daemon("slurmd", &format!("{script}{number}"))
    }

    /// Slurm is told at once, rather than after its `SlurmdTimeout`.
    pub(crate) fn cut_power(&mut self) {
        self.nodes[0] = None;
        self.ask("scontrol update NodeName=n1 State=DOWN Reason=test");
    }

    pub(crate) fn ask(&self, words: &str) -> String {
        let mut words = words.split(' ');
        run_with_input(Command::new(self.desk.path(words.next().unwrap())).args(words), "").stdout
    }

    pub(crate) fn pool(&self, launcher: &str) -> Value {
        let (worker, scratch) = (self.desk.path("stoker-worker"), self.desk.path(""));
        json!({
            "executor": "slurm",
            "slurm": {"partition": "gpu", "launcher": launcher, "worker": worker, "scratch": scratch},
            "shared_dir": self.desk.path("shared"),
            "node": {"gpus": 2, "gpu_memory": "24GB", "cpus": 8, "memory": "4Gi"},
            "slots": 3,
            "price": {"hourly": 3600},
        })
    }

    /// Starts a real SSH server in front of it, and gives the settings to sign in with.
    pub(crate) fn open_to_ssh(&mut self) -> Value {
        let (desk, port) = (&self.desk, next_port());
        for key in ["host_key", "key"] {
            let mut make = Command::new("ssh-keygen");
            make.args(["-q", "-t", "ed25519", "-N", "", "-f"]).arg(desk.path(key));
            run_with_input(&mut make, "").succeeded();
        }
        desk.write("known_hosts", format!("[127.0.0.1]:{port} {}", desk.read("host_key.pub")));
        let home = desk.path("").display().to_string();
        desk.write(
            "passwd",
            format!("root:x:0:0::{home}:/bin/sh\nsshd:x:999:999::/run:/bin/false\n"),
        );
        desk.write("shadow", "root:*:1::::::\n");
        desk.write("banner", "Welcome to the cluster\n");
        let script = format!(
            "mkdir /run/sshd; mount --bind passwd /etc/passwd; mount --bind shadow /etc/shadow
             $(command -v sshd) -D -e -f /dev/null -h $PWD/host_key -o ListenAddress=127.0.0.1:{port} \
             -o AuthorizedKeysFile=$PWD/key.pub -o StrictModes=no -o Banner=$PWD/banner \
             -o SetEnv=PATH=$PWD:/usr/bin:/bin"
        );
        self.daemons.push(self.daemon("sshd", &script));
        until("sshd listens", || self.desk.read("sshd.err").contains("Server listening"));
        let (key, known_hosts) = (self.desk.path("key"), self.desk.path("known_hosts"));
        json!({"host": "root@127.0.0.1", "port": port, "key": key, "known_hosts": known_hosts})
    }

    /// Its unfinished jobs, and the folders of attempts.
    pub(crate) fn leftovers(&self) -> Vec<String> {
        let mut find = Command::new("find");
        find.arg(self.desk.path("shared/attempts")).args(["-mindepth", "2"]);
        let said = self.ask("squeue --noheader") + &run_with_input(&mut find, "").stdout;
        said.lines().map(str::to_owned).collect()
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        for log in ["slurmctld.err", "slurmd.err", "sshd.err"] {
            if std::thread::panicking() {
                eprintln!("{log}:\n{}", self.desk.read_so_far(log));
            }
        }
    }
}
