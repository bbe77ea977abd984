//! Which ports are open, and that a connection without the secret disturbs nothing.

use std::io::{Read, Write};
use std::net::TcpStream;

use trainer_core::Key;

use super::*;

/// The TCP and UDP ports that a process has a socket on. With `listening`, only those that listen.
fn ports(process: Pid, listening: bool) -> Vec<u16> {
    let folder = format!("/proc/{}", process.as_raw_pid());
    let links = fs::read_dir(format!("{folder}/fd")).unwrap().flatten();
    let links: Vec<_> = links.filter_map(|it| fs::read_link(it.path()).ok()).collect();
    let tables =
        ["tcp", "tcp6", "udp", "udp6"].map(|it| fs::read_to_string(format!("{folder}/net/{it}")));
    let tables: String = tables.into_iter().flatten().collect();
    let own = tables.lines().filter_map(|line| {
        let cells: Vec<_> = line.split_whitespace().collect();
        let is_own =
            links.iter().any(|link| link.as_os_str() == &*format!("socket:[{}]", cells[9]));
        let port = u16::from_str_radix(cells[1].rsplit(':').next()?, 16).ok()?;
        (is_own && (!listening || cells[3] == "0A")).then_some(port)
    });
    own.collect()
}

#[test]
fn a_run_on_one_machine_opens_no_port() {
    let mut project = Project::new(ENDLESS);
    // As inside a batch script, where no `srun` has started it.
    project.environment.extend([("SLURM_NTASKS", "4".into()), ("SLURM_PROCID", "0".into())]);
    let running = project.start("--ranks 2");
    for process in running.next_step().into_iter().chain([running.supervisor()]) {
        assert_eq!(ports(process, false), [0; 0]);
    }
    stop(running);
}

#[test]
#[ignore = "slow tier"]
fn unauthenticated_connections_are_dropped_and_disturb_no_step() {
    let job = Job::new(ENDLESS);
    let [first, second, third] = job.begin();
    let processes = first.next_step().into_iter().chain([&first, &second].map(Running::supervisor));
    let open: Vec<_> = processes.flat_map(|process| ports(process, true)).collect();
    assert!(open.len() == 6 && open.contains(&PORT), "{open:?}");

    let mut random = Key(0).stream();
    let garbage: Vec<_> = (0..1 << 20).map(|_| random.bits() as u8).collect();
    let huge_frame = [&b"trainer1"[..], &[0xff; 4], &garbage].concat();
    let mut calls = Vec::new();
    for &port in &open {
        for words in [&b"GET / HTTP/1.1\r\n\r\n"[..], &garbage, &huge_frame, b"trai", b""] {
            let mut call = TcpStream::connect((&*job.host, port)).unwrap();
            _ = call.write_all(words);
            calls.push(call);
        }
    }
    // A machine still gets in, and ranks still find each other, past callers that only wait.
    calls.extend((0..200).map(|_| TcpStream::connect((&*job.host, PORT)).unwrap()));
    let fourth = job.start(3, "");
    job.await_ranks(6);
    for mut call in calls {
        let mut answer = Vec::new();
        call.set_read_timeout(Some(std::time::Duration::from_secs(120))).unwrap();
        let has_ended = call
            .read_to_end(&mut answer)
            .map_or_else(|it| it.kind() == std::io::ErrorKind::ConnectionReset, |_| true);
        assert!(has_ended && answer.len() <= 1, "{answer:?}");
    }

    let stopped = job.stop_and_compare(first, [second, third, fourth], 0);
    assert_has(&stopped.stderr, &["is dropped: it is not a trainer", "not logged"]);
    assert!(stopped.stderr.lines().count() < 10, "{}", stopped.stderr);
}
