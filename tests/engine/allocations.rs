//! A warmed-up step allocates nothing. The count covers every thread, so this binary has one test.

#[expect(dead_code, unused_imports, reason = "the engine's other tests use the rest")]
mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};

use support::{ADAMW, Case, Harness, KEY, Net, one_term};
use trainer_core::Form;
use trainer_graph::Device;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promises are the same ones.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.load(Ordering::Relaxed);
    work();
    ALLOCATIONS.load(Ordering::Relaxed) - before
}

#[test]
fn a_warmed_up_step_allocates_nothing() {
    assert_ne!(allocations_in(|| drop(std::hint::black_box(vec![1]))), 0, "nothing is counted");
    let mut allocating = Vec::new();
    for case in Case::differentiable(Case::all()) {
        let (model, batch) = case.graph.model();
        let mut harness = Harness::on_cpu(&model, &one_term(Form::Graph), ADAMW, 2);
        let plan = harness.training_plan(&model, &Net::projection(&model));
        let mut grads = [(); 2].map(|()| vec![0.0; harness.layout.grad_len()]);
        let mut step = || {
            for share in &mut grads {
                harness.device.forward(&plan, &batch, KEY).unwrap();
                harness.device.backward(&plan, None, share).unwrap();
            }
            let [first, second] = &mut grads;
            if harness.device.max_fused(&plan) > 1 {
                harness.device.forward_fused(&plan, &[(&batch, KEY); 2]).unwrap();
                harness.device.backward(&plan, None, second).unwrap();
            }
            harness.device.add(first, second).unwrap();
            harness.device.update(first, &[1e-3], &mut [0.0; 2]).unwrap();
        };
        step();
        if allocations_in(step) > 0 {
            allocating.push(case.name);
        }
    }
    assert!(allocating.is_empty(), "these cases allocate: {allocating:?}");
}
