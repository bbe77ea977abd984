//! Graphs and files that no SDK would make are refused, and harm nothing.

use crate::support::{Project, assert_has, test_plugin};

const INPUT: &str = "{input='input'}";
const WEIGHT: &str = "{parameter=[64,10]}";
const PRODUCT: &str = "{apply=[{op='matmul'},[0,1]]}";

fn forging(nodes: &[&str], more: &str) -> String {
    format!(
        "--overwrite train.epochs=1 model={{plugin='forged',nodes=[{}]}} {more}",
        nodes.join(",")
    )
}

#[test]
fn a_graph_that_would_read_out_of_bounds_or_fill_memory_is_refused() {
    let project = Project::digits();
    project.run(&forging(&[INPUT, WEIGHT, PRODUCT], "")).exited(0);

    let then = |op: &str, inputs: &str| format!("{{apply=[{{{op}}},[{inputs}]]}}");
    let slice = |span: &str| then(&format!("op='slice',axis=1,{span}"), "2");
    for (last, more, cause) in [
        (then("op='matmul'", "2,3"), "", "node 3 does not come before"),
        (then("op='matmul'", "2,4294967295"), "", "node 4294967295 does not come before"),
        (then("op='matmul'", "2,1"), "", "node 3"),
        (then("op='matmul'", ""), "", "node 3"),
        (then("op='shell'", "2"), "", "unknown variant `shell`"),
        (slice("start=5,count=10,step=1"), "", "node 3"),
        (slice("start=0,count=2,step=-1"), "", "node 3"),
        (slice("start=9,count=3,step=9223372036854775807"), "", "node 3"),
        (then("op='reshape',shape=[32,11]", "2"), "", "node 3"),
        (then("op='reshape',shape=[4294967296,4294967296,320]", "2"), "", "node 3"),
        (then("op='permute',axes=[0,7]", "2"), "", "node 3"),
        (
            then(
                "op='pad',axis=1,before=9223372036854775807,after=9223372036854775807,value=0",
                "2",
            ),
            "",
            "node 3",
        ),
        (then("op='broadcast',shape=[1000000000,32,10]", "2"), "", "node 3"),
        ("{constant=[[1000],[1]]}".into(), "", "1000"),
        ("{parameter=[65536,65536]}".into(), "", "variable `weight3`"),
        ("{parameter=[2000000000]}".into(), "model.repeats=100", "limits.plan_memory"),
        (PRODUCT.into(), "model.output=9", "node 9 does not come before"),
        (PRODUCT.into(), "model.repeats=1000000", "limits.graph_nodes"),
        (PRODUCT.into(), "model.repeats=100000 limits.plugin_result=1MiB", "limits.plugin_result"),
    ] {
        let run = project.run(&forging(&[INPUT, WEIGHT, PRODUCT, &last], more));
        run.exited(2).saying(&["model plugin \"forged\"", cause]);
    }

    // Each tensor may exist, but not all of them.
    let wide = then("op='broadcast',shape=[5000000,32,10]", "2");
    let [first, second] = ["3", "4"].map(|it| then("op='softmax',axis=0", it));
    let sum = then("op='reduce',function='sum',axes=[0],keep_axes=false", "5");
    let nodes = [INPUT, WEIGHT, PRODUCT, &wide, &first, &second, &sum];
    let run = project.run(&forging(&nodes, "limits.plan_memory=8GiB"));
    run.exited(2).saying(&["working memory", "limits.plan_memory"]);
}

#[test]
fn an_index_that_is_out_of_bounds_only_when_the_graph_runs_is_a_fault() {
    let project = Project::digits();
    for index in ["10", "-1", "4611686018427387904"] {
        let columns = format!("{{constant=[[10],[0,1,2,3,4,5,6,7,8,{index}]]}}");
        let nodes = [INPUT, WEIGHT, PRODUCT, &columns, "{apply=[{op='take',axis=1},[2,3]]}"];
        let run = project.run(&forging(&nodes, "")).exited(3);
        assert!(
            run.events("fault").iter().all(|fault| fault["kind"] == "device"),
            "{}",
            run.stderr
        );
        assert_has(run.stderr, &[index]);
    }
}

#[test]
fn a_huge_table_is_refused() {
    const TABLES: u8 = 4;
    let (wasm, mut at) = (test_plugin("forged"), 8);
    let section = loop {
        let digits = 1 + wasm[at + 1..].iter().take_while(|&&byte| byte >= 0x80).count();
        let size = wasm[at + 1..][..digits]
            .iter()
            .rev()
            .fold(0, |size, byte| size << 7 | usize::from(byte & 0x7f));
        let end = at + 1 + digits + size;
        if wasm[at] == TABLES {
            break at..end;
        }
        at = end;
    };
    // One table of functions, with 2^27 places to begin with.
    let huge = [TABLES, 7, 1, 0x70, 0, 0x80, 0x80, 0x80, 0x40];
    let project = Project::digits();
    project.write(
        "plugins/forged.wasm",
        [&wasm[..section.start], &huge, &wasm[section.end..]].concat(),
    );
    let run = project.run(&forging(&[INPUT, WEIGHT, PRODUCT], ""));
    run.exited(2).saying(&["model plugin \"forged\"", "table", "134217728"]);
}

#[test]
fn a_pinned_hash_admits_one_file() {
    let project = Project::unruly();
    let hash = project.ask("plugin inspect plugins/unruly.wasm --json").json()["sha256"].clone();
    let pinned = format!("--overwrite train.max_steps=1 loss.sha256={hash}");
    project.run(&pinned).exited(0);
    // An empty custom section changes nothing but the hash.
    project.write("plugins/unruly.wasm", [test_plugin("unruly"), vec![0, 1, 0]].concat());
    project.run(&pinned).exited(2).saying(&["loss.sha256", "plugins/unruly.wasm has the hash"]);
}

#[test]
fn control_characters_in_plugin_metadata_are_escaped() {
    let project = Project::digits();
    project.write("plugins/\u{1b}[2J.wasm", "not Wasm");
    let said = project.ask("plugin inspect plugins/forged.wasm").exited(0).stdout;
    assert!(said.contains(r"\u{1b}[2J") && !said.contains('\u{1b}'), "{said}");
    let said = project.ask("plugin list --plugins plugins").exited(0).stdout;
    assert_has(&said, &[r"\u{1b}[2J.wasm: it is not WebAssembly", "plugins/forged.wasm"]);
    assert!(!said.contains('\u{1b}'));
}
