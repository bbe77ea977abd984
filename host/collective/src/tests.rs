//! Tests of the all-reduce, over shared memory and TCP.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::Duration;

use trainer_base::FaultKind;
use trainer_base::limits::Time;
use trainer_base::watch::Cancel;
use trainer_net::Secret;

use crate::shared_memory::BLOCK;
use crate::tree::Subtree;
use crate::*;

const PATIENT: Time = Time(Duration::from_secs(60));
const BRIEF: Time = Time(Duration::from_millis(50));

/// Values so unlike in size that any other order of addition rounds differently.
fn value(leaf: usize, column: usize) -> f32 {
    ((leaf * 7919 + column * 31) as f32).sin() * 10f32.powi(((leaf + column) % 7) as i32)
}

fn tree_sum(leaves: Range<usize>, column: usize) -> f32 {
    if leaves.len() == 1 {
        return value(leaves.start, column);
    }
    let middle = leaves.start + leaves.len().next_power_of_two() / 2;
    tree_sum(leaves.start..middle, column) + tree_sum(middle..leaves.end, column)
}

/// Every rank's end, for machines with these numbers of ranks.
fn all_ranks(
    machines: &[usize],
    length: usize,
    leaves: usize,
    [patience, grace]: [Time; 2],
) -> Vec<ShmAllReduce> {
    let (ip, secret) = (Ipv4Addr::LOCALHOST.into(), Secret::new(&[7; 16]).unwrap());
    let boards: Vec<_> =
        machines.iter().map(|_| PeerListener::open(ip, secret.clone()).unwrap()).collect();
    let addresses: Vec<_> = boards.iter().map(|it| SocketAddr::new(ip, it.port)).collect();
    let rank_offsets: Vec<_> =
        (0..=machines.len()).map(|nth| machines[..nth].iter().sum()).collect();
    let mut ends = Vec::new();
    for (machine, &ranks) in machines.iter().enumerate() {
        let shm_layout = ShmLayout { ranks, length, leaves };
        let shared = shm_layout.allocate().unwrap();
        ends.extend((0..ranks).map(|rank| {
            let (rank_offsets, addresses) = (rank_offsets.clone(), addresses.clone());
            let end =
                ShmAllReduce::join(&shared, shm_layout, rank, patience, Cancel::default()).unwrap();
            end.across(
                &boards[machine],
                Topology { generation: 1, rank_offsets, addresses, machine },
                grace,
            )
            .unwrap()
        }));
    }
    ends
}

fn push_leaves(end: &mut ShmAllReduce, leaves: Range<usize>) {
    for leaf in leaves {
        end.next_leaf().unwrap().iter_mut().zip(0..).for_each(|(it, at)| *it = value(leaf, at));
        let add = |into: &mut [f32], from: &[f32]| {
            into.iter_mut().zip(from).for_each(|(a, b)| *a += b);
            Ok::<_, ()>(())
        };
        end.push(Subtree::leaf(leaf), add).unwrap();
    }
}

/// All-reduces each number of leaves in turn, and gives the most bytes that a rank sent.
fn reduce_all(machines: &[usize], length: usize, counts: &[usize]) -> u64 {
    let mut ends = all_ranks(machines, length, *counts.iter().max().unwrap(), [PATIENT; 2]);
    let rank_offsets = ends.len();
    let sums = counts.iter().map(|&leaves| (0..length).map(|at| tree_sum(0..leaves, at)).collect());
    let sums: Vec<Vec<_>> = sums.collect();
    let take_part = |group_rank: usize, end: &mut ShmAllReduce| {
        end.self_test().and_then(|()| end.barrier()).unwrap();
        let before = end.bytes_sent();
        for (leaves, expected) in counts.iter().zip(&sums) {
            let edges: Vec<_> =
                (0..=rank_offsets).map(|group_rank| group_rank * leaves / rank_offsets).collect();
            push_leaves(end, edges[group_rank]..edges[group_rank + 1]);
            assert!(end.reduce(&edges).unwrap() == expected, "{machines:?}: {edges:?}");
        }
        end.bytes_sent() - before
    };
    thread::scope(|scope| {
        let ends = ends.iter_mut().enumerate();
        let threads: Vec<_> =
            ends.map(|(group_rank, end)| scope.spawn(move || take_part(group_rank, end))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).max().unwrap()
    })
}

#[test]
fn a_rank_that_computed_for_an_idle_one_frees_the_slots_that_took() {
    let shm_layout = ShmLayout { ranks: 2, length: 100_001, leaves: 8 };
    let shared = shm_layout.allocate().unwrap();
    let sum = Vec::from_iter((0..shm_layout.length).map(|at| tree_sum(0..8, at)));
    let mut ends = [0, 1].map(|rank| {
        ShmAllReduce::join(&shared, shm_layout, rank, PATIENT, Cancel::default()).unwrap()
    });
    let slots_held = [[0, 8, 8], [0, 4, 8]].map(|edges| {
        thread::scope(|scope| {
            for (end, share) in ends.iter_mut().zip(edges.windows(2)) {
                scope.spawn(|| {
                    push_leaves(end, share[0]..share[1]);
                    assert!(end.reduce(&edges).unwrap() == sum);
                    end.release();
                });
            }
        });
        shared.file().metadata().unwrap().blocks() as usize * 512 / size_of_val(&sum[..])
    });
    assert_eq!(slots_held, [1, 6]);
}

#[test]
fn any_ranks_on_any_machines_give_the_trees_bits() {
    let counts: Vec<_> = (1..=19).collect();
    for machines in [&[1][..], &[2], &[3], &[5], &[1, 1], &[2, 1], &[1, 3, 2], &[1; 7]] {
        reduce_all(machines, 2 * BLOCK + 37, &counts);
    }
    // Fewer columns than machines, and many buckets.
    reduce_all(&[1, 2, 1], 2, &counts);
    reduce_all(&[1, 2, 1], 700_001, &[7]);
}

#[test]
fn what_a_rank_sends_does_not_grow_with_the_machines() {
    const LENGTH: usize = 1 << 14;
    for machines in [2, 4, 16] {
        let (sent, size) = (reduce_all(&vec![1; machines], LENGTH, &[2 * machines]), 4 * LENGTH);
        assert_eq!(sent as usize, 2 * size * (machines - 1) / machines);
    }
}

#[test]
fn the_start_of_a_sum_goes_to_one_receiver_alone() {
    const FLOATS: usize = 3 << 10;
    for (machines, shares_sent) in [(&[3][..], [0, 0, 0]), (&[1, 1, 1], [3, 2, 3])] {
        let (mut ends, extent) = (
            all_ranks(machines, 2 * FLOATS, 3, [PATIENT; 2]),
            Extent { floats: FLOATS, receiver: Some(1) },
        );
        thread::scope(|scope| {
            for (rank, end) in ends.iter_mut().enumerate() {
                scope.spawn(move || {
                    end.next_leaf()
                        .unwrap()
                        .iter_mut()
                        .zip(0..)
                        .for_each(|(it, at)| *it = value(rank, at));
                    end.push(Subtree::leaf(rank), |_, _| Err("one leaf needs no sum")).unwrap();
                    let sums = end.reduce_extent(&[0, 1, 2, 3], extent).unwrap();
                    assert!(
                        rank != 1
                            || sums.iter().copied().eq((0..FLOATS).map(|at| tree_sum(0..3, at)))
                    );
                    assert_eq!(end.bytes_sent() as usize, shares_sent[rank] * 4 * FLOATS / 3);
                });
            }
        });
    }
}

#[test]
fn a_wait_for_an_absent_peer_ends_and_names_it() {
    for machines in [&[2][..], &[1, 1]] {
        let mut ends = all_ranks(machines, 2, 1, [BRIEF, PATIENT]);
        assert_eq!(ends[0].reduce(&[0, 0, 1]).unwrap_err().kind, FaultKind::RankStall);
        assert!(ends[0].absent().eq([1]));
    }

    let (shm_layout, cancel) = (ShmLayout { ranks: 2, length: 1, leaves: 1 }, Cancel::default());
    let end =
        ShmAllReduce::join(&shm_layout.allocate().unwrap(), shm_layout, 0, PATIENT, cancel.clone());
    cancel.cancel();
    assert_eq!(end.unwrap().reduce(&[0, 0, 1]).unwrap_err().kind, FaultKind::Cancelled);
}

#[test]
fn a_connection_that_breaks_is_named_after_the_grace() {
    let [mut first, mut second] =
        all_ranks(&[1, 1], 2, 1, [PATIENT, BRIEF]).try_into().ok().unwrap();
    let leaving = thread::spawn(move || second.barrier());
    first.barrier().and(leaving.join().unwrap()).unwrap();
    let fault = first.barrier().unwrap_err();
    assert!(fault.message.contains("the connection to 127.0.0.1:"), "{fault}");
    assert!(first.absent().eq([1]));
}

#[test]
fn a_port_that_cannot_be_reached_is_named_with_the_cause() {
    let (ip, shm_layout) =
        (Ipv4Addr::LOCALHOST.into(), ShmLayout { ranks: 1, length: 1, leaves: 1 });
    let [ours, other] =
        [7, 8].map(|byte| PeerListener::open(ip, Secret::new(&[byte; 16]).unwrap()).unwrap());
    let addresses = [&other, &ours].map(|it| SocketAddr::new(ip, it.port)).into();
    let topology = Topology { generation: 1, rank_offsets: vec![0, 1, 2], addresses, machine: 1 };
    let end = ShmAllReduce::join(
        &shm_layout.allocate().unwrap(),
        shm_layout,
        0,
        PATIENT,
        Cancel::default(),
    );
    let fault = end.unwrap().across(&ours, topology, BRIEF).unwrap().barrier().unwrap_err();
    assert!(
        fault.message.ends_with(&format!(":{} failed: it has a different secret", other.port)),
        "{fault}"
    );
}
