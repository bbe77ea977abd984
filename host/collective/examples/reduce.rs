//! One rank of the benchmark in `bench/reduce.py`, which gives it its orders on standard input.
//!
//! `reduce RANK RANKS memory|tcp` prints a line of how it can be reached, and reads every rank's.
//! Then, for each `FLOATS REPEATS` that it reads, it prints the median seconds of an all-reduce.

use std::error::Error;
use std::io::{Lines, StdinLock, stdin};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use trainer_base::SharedFile;
use trainer_base::limits::Time;
use trainer_base::watch::Cancel;
use trainer_collective::tree::Subtree;
use trainer_collective::{PeerListener, ShmAllReduce, ShmLayout, Topology};
use trainer_net::Secret;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PATIENCE: Time = Time(Duration::from_secs(60));

/// Prints `own`, and reads what every rank has printed.
fn share(own: impl serde::Serialize, input: &mut Lines<StdinLock>) -> Result<serde_json::Value> {
    println!("{}", serde_json::to_string(&own)?);
    Ok(serde_json::from_str(&input.next().ok_or("no answer")??)?)
}

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let [rank, ranks, transport] = &words[..] else { return Err("see bench/reduce.py".into()) };
    let (rank, ranks, is_tcp): (usize, usize, _) =
        (rank.parse()?, ranks.parse()?, transport == "tcp");
    let (ip, mut input) = (Ipv4Addr::LOCALHOST.into(), stdin().lines());
    let peer_listener = PeerListener::open(ip, Secret::new(b"for the benchmark alone")?)?;
    let addresses: Vec<_> =
        serde_json::from_value(share(SocketAddr::new(ip, peer_listener.port), &mut input)?)?;

    for generation in 0.. {
        let Some(order) = input.next() else { break };
        let [length, repeats]: [usize; 2] = serde_json::from_str(&order?)?;
        let shm_layout = ShmLayout { ranks: if is_tcp { 1 } else { ranks }, length, leaves: ranks };
        let (own, cancel) = (shm_layout.allocate()?, Cancel::default());
        let first = serde_json::from_value(share(own.handle(), &mut input)?[0].take())?;
        let mut shm = if is_tcp {
            let (rank_offsets, addresses) = ((0..=ranks).collect(), addresses.clone());
            let topology = Topology { generation, rank_offsets, addresses, machine: rank };
            ShmAllReduce::join(&own, shm_layout, 0, PATIENCE, cancel)?.across(
                &peer_listener,
                topology,
                PATIENCE,
            )?
        } else {
            ShmAllReduce::join(&SharedFile::open(first)?, shm_layout, rank, PATIENCE, cancel)?
        };
        shm.self_test()?;
        println!("{}", median_seconds(&mut shm, rank, ranks, repeats)?);
    }
    Ok(())
}

/// As on Gloo's side, filling the buffer and the barrier are not timed, and the answer is checked.
fn median_seconds(
    shm: &mut ShmAllReduce,
    rank: usize,
    ranks: usize,
    repeats: usize,
) -> Result<f64> {
    let (edges, mut times): (Vec<_>, _) = ((0..=ranks).collect(), Vec::new());
    for _ in 0..repeats {
        shm.next_leaf()?.fill(1.0);
        shm.push(Subtree::leaf(rank), |_, _| Err("one leaf needs no sum"))?;
        shm.barrier()?;
        let start = Instant::now();
        let last = shm.reduce(&edges)?.last().copied();
        times.push(start.elapsed());
        assert_eq!(last, Some(ranks as f32));
    }
    times.sort();
    Ok(times[repeats / 2].as_secs_f64())
}
