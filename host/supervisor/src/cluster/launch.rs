//! Which machine of which job this is, from the flags or from what a launcher has set.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::unix::ffi::OsStrExt;

use trainer_base::files::read_file;
use trainer_base::limits::RANKS;
use trainer_base::{ConfigError, Limits};
use trainer_core::Key;
use trainer_net::Secret;
use trainer_setup::Tasks;

use crate::args::MachinesArgs;

/// A launcher's variables, for the number of tasks and this one's, in all and on this machine.
struct Launcher {
    count: &'static str,
    own: &'static str,
    local_count: &'static str,
    local_own: &'static str,
}

const fn launcher([count, own, local_count, local_own]: [&'static str; 4]) -> Launcher {
    Launcher { count, own, local_count, local_own }
}

const SLURM: Launcher = launcher([
    "SLURM_STEP_NUM_TASKS",
    "SLURM_PROCID",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_LOCALID",
]);
const PMI: Launcher = launcher(["PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID"]);
const KUBEFLOW: Launcher = launcher(["PET_NNODES", "PET_NODE_RANK", "", ""]);

/// The innermost first, since `srun` may have started any of the others. A batch script has no
/// step, so a `trainer` that it runs without `srun` is alone.
const LAUNCHERS: [Launcher; 5] = [
    // Its WORLD_SIZE counts the processes that torchrun would start in each pod.
    KUBEFLOW,
    launcher(["WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"]),
    launcher([
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
    ]),
    PMI,
    SLURM,
];

/// Below the ports that the kernel hands out.
const PORTS: std::ops::Range<u64> = 20_000..30_000;

pub struct Launch {
    pub nodes: usize,
    pub node: usize,
    pub min_nodes: Option<usize>,
    /// The coordinator's host.
    pub host: String,
    pub port: u16,
    pub secret: Secret,
    pub tasks: Tasks,
}

type Env = HashMap<OsString, OsString>;

fn variable(env: &Env, name: &str) -> Option<String> {
    env.get(OsStr::new(name))?
        .to_str()
        .map(|text| text.trim().to_owned())
        .filter(|text| !text.is_empty())
}

fn number(env: &Env, name: &str) -> Result<Option<usize>, ConfigError> {
    let parse = |text: String| {
        let own =
            if name == SLURM.local_count { entry_of_node(env, &text) } else { text.parse().ok() };
        own.ok_or_else(|| ConfigError::new(name, format_args!("{text:?} is not a whole number")))
    };
    variable(env, name).map(parse).transpose()
}

/// This machine's entry in a list of Slurm's, in which `2(x3),1` is 2, 2, 2 and 1.
fn entry_of_node(env: &Env, list: &str) -> Option<usize> {
    let mut before: usize = variable(env, "SLURM_NODEID").map_or(Some(0), |it| it.parse().ok())?;
    for run in list.split(',') {
        let (entry, times) = run.trim_end_matches(')').split_once("(x").unwrap_or((run, "1"));
        match before.checked_sub(times.parse().ok()?) {
            Some(rest) => before = rest,
            None => return entry.parse().ok(),
        }
    }
    None
}

/// The launcher that numbers the tasks, and the one that numbers those of this machine. They differ
/// where `srun` speaks PMI, or a script has made `RANK` from Slurm's number.
fn launchers(env: &Env) -> [Option<&'static Launcher>; 2] {
    let is_under_torchrun = variable(env, "LOCAL_RANK").is_some();
    let is_set = |it: &&Launcher| variable(env, it.count).and(variable(env, it.own)).is_some();
    let mut all = LAUNCHERS
        .iter()
        .filter(is_set)
        .filter(|it| it.count != KUBEFLOW.count || !is_under_torchrun)
        .filter(|it| ![PMI.count, SLURM.count].contains(&it.count) || !is_in_slurm_shell(env));
    [all.clone().next(), all.find(|it| variable(env, it.local_own).is_some())]
}

/// `srun -n4 --pty bash` numbers four tasks, but a command typed there runs once. The tasks of an
/// `srun` that is typed there inherit the variable, and have no terminal.
fn is_in_slurm_shell(env: &Env) -> bool {
    variable(env, "SLURM_PTY_PORT").is_some()
        && variable(env, "SLURM_TASK_PID") != Some(std::process::id().to_string())
        && std::fs::File::open("/dev/tty").is_ok()
}

impl Launch {
    /// `None` for a run on one machine, which opens no port.
    pub fn find(given: &MachinesArgs) -> Result<Option<Self>, ConfigError> {
        Self::from_env(&std::env::vars_os().collect(), given)
    }

    fn from_env(env: &Env, given: &MachinesArgs) -> Result<Option<Self>, ConfigError> {
        let [launcher, local] = launchers(env);
        let told =
            |pick: fn(&Launcher) -> &str| launcher.map_or(Ok(None), |it| number(env, pick(it)));
        let (nodes, node) = match given.nodes {
            Some(1) if given.coordinator.is_none() => return Ok(None),
            Some(nodes) => (nodes, given.node_rank.or(told(|it| it.own)?)),
            None => (told(|it| it.count)?.unwrap_or(1), given.node_rank.or(told(|it| it.own)?)),
        };
        let node = node.or(number(env, "JOB_COMPLETION_INDEX")?.filter(|_| nodes > 1));
        if nodes <= 1 && node.is_none_or(|node| node == 0) && given.coordinator.is_none() {
            return Ok(None);
        }
        let node = node.or((nodes == 1).then_some(0));
        let node = node
            .ok_or_else(|| ConfigError::new("--node-rank", "say which machine this is, from 0"))?;
        if nodes > RANKS || node >= RANKS {
            return Err(ConfigError::new(
                "--nodes",
                format_args!("a job has at most {RANKS} ranks"),
            ));
        }
        if given.min_nodes.is_some_and(|least| least > nodes) {
            return Err(ConfigError::new(
                "--min-nodes",
                format_args!("the job starts with {nodes}"),
            ));
        }

        let here = |pick: fn(&Launcher) -> &str| local.map_or(Ok(None), |it| number(env, pick(it)));
        let (count, own) =
            (here(|it| it.local_count)?.unwrap_or(1).max(1), here(|it| it.local_own)?);
        // Processes that torchrun or mpirun starts within one of Slurm's tasks share its GPUs.
        let has_own_gpus = variable(env, "SLURM_GPUS_PER_TASK").is_some()
            && number(env, SLURM.local_count)?.is_some_and(|slurms| slurms >= count);
        let tasks = Tasks { count, own: own.unwrap_or(0), has_own_gpus };
        let is_step = local.is_some_and(|it| it.count == SLURM.count);
        let (host, port) = match &given.coordinator {
            Some(address) => split_address(address)?,
            None => launchers_address(env, count >= nodes, is_step)?,
        };
        Ok(Some(Self {
            nodes,
            node,
            min_nodes: given.min_nodes,
            host,
            port,
            secret: secret(env, given)?,
            tasks,
        }))
    }

    pub fn address(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    /// Where this machine's ports listen. A job whose coordinator is on loopback stays on loopback.
    /// Otherwise they take every address, since a machine's own name may well resolve to loopback.
    pub fn listening_ip(&self) -> IpAddr {
        match self.host.parse::<IpAddr>() {
            Ok(ip) if ip.is_loopback() => ip,
            _ if self.host == "localhost" => Ipv4Addr::LOCALHOST.into(),
            _ => Ipv6Addr::UNSPECIFIED.into(),
        }
    }

    /// Where its ranks listen, and a secret that only those of the same `session` have.
    pub fn peer_listener(&self, session: &str) -> (IpAddr, Secret) {
        (self.listening_ip(), self.secret.derived(session))
    }
}

fn split_address(address: &str) -> Result<(String, u16), ConfigError> {
    let parts = address.rsplit_once(':').and_then(|(host, port)| {
        let host = host.trim_start_matches('[').trim_end_matches(']');
        Some((host.to_owned(), port.parse().ok().filter(|&port| port != 0 && !host.is_empty())?))
    });
    let why = format_args!("expected HOST:PORT, such as node1:29501, and found {address:?}");
    parts.ok_or_else(|| ConfigError::new("--coordinator", why))
}

/// Only a Slurm step's own tasks may use its variables: mpirun starts some tasks in a step, and
/// others outside.
fn launchers_address(
    env: &Env,
    is_all_here: bool,
    is_step: bool,
) -> Result<(String, u16), ConfigError> {
    let host = is_all_here.then(|| Ipv4Addr::LOCALHOST.to_string());
    let host =
        host.or_else(|| variable(env, "MASTER_ADDR")).or_else(|| variable(env, "PET_MASTER_ADDR"));
    let of_step = |name| variable(env, name).filter(|_| is_step);
    let slurms = || of_step("SLURM_STEP_NODELIST").or_else(|| variable(env, "SLURM_JOB_NODELIST"));
    let Some(host) = host.or_else(|| slurms().map(|list| first_host(&list))) else {
        let why = "give the first machine's HOST:PORT, here or as TRAINER_COORDINATOR";
        return Err(ConfigError::new("--coordinator", why));
    };
    // torchrun's own store holds MASTER_PORT.
    let beside = number(env, "MASTER_PORT")?
        .or(number(env, "PET_MASTER_PORT")?)
        .map(|port| port as u64 % 65_536 + 1);
    // What tells one job from another gives each a port of its own.
    let names =
        [variable(env, "SLURM_JOB_ID"), of_step("SLURM_STEP_ID"), variable(env, "PMIX_NAMESPACE")];
    let of_job = || names.iter().flatten().fold(Key(0), |key, it| key.named(it)).0;
    Ok((host, (PORTS.start + beside.unwrap_or_else(of_job) % (PORTS.end - PORTS.start)) as u16))
}

/// `gpu07` of `gpu[07-09,12],cpu1`, and `r1n3` of `r[1-2]n[3,5]`.
fn first_host(list: &str) -> String {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let (plain, tail) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        host += plain;
        let Some((ranges, tail)) = tail.strip_prefix('[').and_then(|it| it.split_once(']')) else {
            return host;
        };
        host += ranges.split(['-', ',']).next().unwrap_or_default();
        rest = tail;
    }
}

fn secret(env: &Env, given: &MachinesArgs) -> Result<Secret, ConfigError> {
    let (place, text) = match (&given.secret_file, env.get(OsStr::new("TRAINER_SECRET"))) {
        (Some(path), _) => {
            let place = format!("--secret-file {}", path.display());
            (place, read_file(path, 1 << 20, Limits::default().io))
        }
        (None, Some(text)) => ("TRAINER_SECRET".into(), Ok(text.as_bytes().to_vec())),
        (None, None) => {
            ("TRAINER_SECRET".into(), Err("a job on several machines needs a secret".into()))
        }
    };
    text.and_then(|text| Secret::new(&text)).map_err(|why| {
        let advice = "Give every machine the same one: export TRAINER_SECRET=$(head -c 24 /dev/urandom | base64)";
        ConfigError::new(place, why).with_lines([advice.to_owned()])
    })
}
