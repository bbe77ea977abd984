use super::*;

fn find(variables: &str) -> Result<Option<Launch>, ConfigError> {
    let all = format!("TRAINER_SECRET=0123456789abcdef0123456789abcdef {variables}");
    let pairs = all.split_whitespace().filter_map(|it| it.split_once('='));
    let env = pairs.map(|(name, value)| (name.into(), value.into())).collect();
    Launch::from_env(&env, &MachinesArgs::default())
}

/// The job's size and this task's place in it; then the same on this machine.
fn places(variables: &str) -> [usize; 4] {
    let Launch { nodes, node, tasks, .. } = find(variables).unwrap().unwrap();
    [nodes, node, tasks.count, tasks.own]
}

const SRUN: &str = "SLURM_STEP_NUM_TASKS=7 SLURM_PROCID=5 SLURM_STEP_TASKS_PER_NODE=2(x2),3 \
                    SLURM_NODEID=2 SLURM_LOCALID=1 SLURM_STEP_NODELIST=gpu[07-09] SLURM_JOB_ID=1";

#[test]
fn a_batch_script_or_a_single_task_runs_alone() {
    for variables in ["", "SLURM_NTASKS=4 SLURM_PROCID=0", "WORLD_SIZE=1 RANK=0"] {
        assert!(find(variables).unwrap().is_none(), "{variables}");
    }
}

#[test]
fn each_launchers_variables_are_read() {
    assert_eq!(places(SRUN), [7, 5, 3, 1]);
    assert_eq!(
        places("WORLD_SIZE=4 RANK=3 LOCAL_WORLD_SIZE=2 LOCAL_RANK=1 MASTER_ADDR=a"),
        [4, 3, 2, 1]
    );
    assert_eq!(
        places("PET_NNODES=3 PET_NODE_RANK=2 WORLD_SIZE=24 RANK=2 PET_MASTER_ADDR=a"),
        [3, 2, 1, 0]
    );
    assert_eq!(places("PMI_SIZE=2 PMI_RANK=1 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=1"), [2, 1, 2, 1]);
    let mpirun = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 \
                  OMPI_COMM_WORLD_LOCAL_RANK=1";
    assert_eq!(places(mpirun), [2, 1, 2, 1]);
}

#[test]
fn the_innermost_launcher_numbers_the_tasks() {
    let torchrun = "WORLD_SIZE=56 RANK=41 LOCAL_WORLD_SIZE=8 LOCAL_RANK=1 MASTER_ADDR=a";
    assert_eq!(places(&format!("{SRUN} {torchrun}")), [56, 41, 8, 1]);
}

#[test]
fn tasks_share_their_gpus_unless_slurm_gave_each_its_own() {
    let sharing = |more| find(&format!("{SRUN} {more}")).unwrap().unwrap().tasks.sharing_gpus();
    assert_eq!(["", "SLURM_GPUS_PER_TASK=1"].map(sharing), [(3, 1), (1, 0)]);
}

#[test]
fn the_coordinator_is_the_first_host_on_a_port_of_the_jobs_own() {
    let [first, other] =
        ["", "SLURM_JOB_ID=2"].map(|it| find(&format!("{SRUN} {it}")).unwrap().unwrap());
    assert!(first.host == "gpu07" && first.port != other.port);
    let beside = find("WORLD_SIZE=2 RANK=1 MASTER_ADDR=::1 MASTER_PORT=29500").unwrap().unwrap();
    assert_eq!(beside.address(), "[::1]:29501");
    assert_eq!(["r[1-2]n[3,5]", "a,b", "n[12,3],m"].map(first_host), ["r1n3", "a", "n12"]);
}

#[test]
fn a_variable_that_is_no_number_is_named() {
    let error = find("WORLD_SIZE=two RANK=0").err().unwrap().to_string();
    assert_eq!(error, r#"WORLD_SIZE: "two" is not a whole number"#);
}
