//! A kernel for each chain. Sizes and addresses are its arguments, so one kernel serves every shape.

use std::fmt::Write;

use trainer_graph::{Chain, ElementType, Function, Link, Operand, View};

use crate::slice::{LANES, Typed};

pub(crate) const NAME: &str = "chain";

fn type_name(element: impl Into<ElementType>) -> &'static str {
    match element.into() {
        ElementType::Float32 => "float",
        ElementType::BFloat16 => "bf16",
        ElementType::Float16 => "f16",
        ElementType::Int64 => "i64",
        ElementType::Uint8 => "u8",
    }
}

/// Whether a thread can take [`LANES`] elements that lie along one dimension of every load.
pub fn has_lanes(chain: &Chain) -> bool {
    let line = chain.lines.map(|it| if it.inner == 1 { it.length } else { it.inner });
    let runs = chain.loads.iter().map(|view| view.innermost().count);
    runs.chain(line).chain([chain.count]).all(|count| count.is_multiple_of(LANES))
}

/// Whether every thread's lanes of a view are one aligned vector.
fn is_packed(view: &View, buffer: Typed) -> bool {
    let (innermost, outer) = view.axes().split_last().expect("a view has a dimension");
    let mut starts = outer.iter().map(|axis| axis.stride.unsigned_abs()).chain([view.offset()]);
    innermost.stride == 1
        && buffer.at.has_lanes()
        && starts.all(|start| start.is_multiple_of(LANES))
}

pub(crate) fn streams(chain: &Chain) -> impl Iterator<Item = (usize, u64)> {
    chain.links.iter().enumerate().filter_map(|(nth, link)| match link.function {
        Function::Random { stream, .. } => Some((nth, stream)),
        _ => None,
    })
}

fn name(operand: Operand) -> String {
    match operand {
        Operand::Load(nth) => format!("x{nth}[lane]"),
        Operand::Link(nth) => format!("y{nth}"),
    }
}

/// No pointer is `restrict`: an output may lie just where an input does.
pub(crate) fn source(chain: &Chain, inputs: &[Typed], outputs: &[Typed]) -> String {
    let [mut parameters, mut loads, mut lane, mut stores] = [const { String::new() }; 4];
    for (nth, (view, &input)) in chain.loads.iter().zip(inputs).enumerate() {
        let (stored, computed) = (type_name(input.element), type_name(input.element.dtype()));
        _ = write!(parameters, ", const {stored}* in{nth}, Walk<{}> walk{nth}", view.axes().len());
        let from = format!("in{nth} + walk{nth}.place(first)");
        let load = match view.innermost().stride {
            0 => format!("load_apart<{computed}>({from}, 0)"),
            _ if is_packed(view, input) => format!("load<{computed}>({from})"),
            _ => format!("load_apart<{computed}>({from}, walk{nth}.strides[0])"),
        };
        _ = writeln!(loads, "const auto x{nth} = {load};");
    }
    streams(chain).for_each(|(nth, _)| _ = write!(parameters, ", u64 stream{nth}"));
    for (nth, link) in chain.links.iter().enumerate() {
        _ = writeln!(lane, "const {} y{nth} = {};", type_name(link.dtype), expression(nth, link));
    }
    for (nth, (&operand, output)) in chain.stores.iter().zip(outputs).enumerate() {
        let store = if output.at.has_lanes() { "store" } else { "store_apart" };
        _ = write!(parameters, ", {}* out{nth}", type_name(output.element));
        _ = writeln!(loads, "Pack<{}, LANES> z{nth};", type_name(output.element.dtype()));
        _ = writeln!(lane, "z{nth}[lane] = {};", name(operand));
        _ = writeln!(stores, "{store}(out{nth} + first, z{nth});");
    }
    let [mut folds, mut results] = [const { String::new() }; 2];
    for (nth, &(fold, operand)) in chain.folds.iter().enumerate() {
        _ = write!(parameters, ", float* folded{nth}");
        _ = write!(results, "folded{nth},");
        folds += &format!("{fold:?},").to_uppercase();
        _ = writeln!(lane, "terms[{nth}][lane] = {};", name(operand));
    }
    let body = format!("{loads}FOR_EACH_LANE(lane) {{\n{lane}}}\n{stores}");
    match chain.lines {
        None => format!(
            "KERNEL {NAME}(u32 count, const u64* key{parameters}) {{\n\
             FOR_EACH(pack, count / LANES) {{\nconst u32 first = pack * LANES;\n{body}}}\n}}\n"
        ),
        Some(_) => format!(
            "KERNEL {NAME}(Folding folding, const u64* key{parameters}) {{\n\
             const Fold folds[] = {{{folds}}};\nfloat* const results[] = {{{results}}};\n\
             fold_lines(folding, folds, results, [&](u32 first, Floats* terms) {{\n{body}}});\n}}\n"
        ),
    }
}

/// A call of one of the functions in elementwise.cu.
fn expression(nth: usize, link: &Link) -> String {
    let function = match link.function {
        Function::Unary(function) => format!("{function:?}"),
        Function::Binary(function) => format!("{function:?}"),
        Function::Compare(function) => format!("{function:?}"),
        Function::Select => "select".into(),
        Function::Round => "round".into(),
        Function::ReluGradient => "relu_gradient".into(),
        Function::Gelu { approximate } => format!("gelu<{approximate}>"),
        Function::GeluGradient { approximate } => format!("gelu_gradient<{approximate}>"),
        Function::Cast => format!("to_{}", type_name(link.dtype)),
        Function::Random { distribution, .. } => {
            return format!("op_{distribution:?}(key_at(*key, stream{nth}), first + lane)")
                .to_lowercase();
        }
    };
    let operands = Vec::from_iter(link.operands.iter().map(|&operand| name(operand)));
    format!("op_{}({})", function.to_lowercase(), operands.join(", "))
}
