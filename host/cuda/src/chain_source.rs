//! A kernel for each chain of elementwise instructions. Sizes and addresses are its arguments, so
//! one kernel serves every shape.

use std::fmt::Write;

use trainer_core::DType;
use trainer_graph::{Buffer, Chain, Kernel, Link, Operand};

pub(crate) const NAME: &str = "chain";

fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::Float32 => "float",
        DType::Int64 => "i64",
        DType::Uint8 => "u8",
    }
}

pub(crate) fn is_repeated(load: &Buffer, chain: &Chain) -> bool {
    load.count != chain.count && load.count != 1
}

pub(crate) fn streams(chain: &Chain) -> impl Iterator<Item = (usize, u64)> {
    chain.links.iter().enumerate().filter_map(|(nth, link)| match link.instruction.kernel {
        Kernel::Random { stream, .. } => Some((nth, stream)),
        _ => None,
    })
}

/// No pointer is `restrict`: an output may lie just where an input does.
pub(crate) fn source(chain: &Chain) -> String {
    let (mut parameters, mut body) = (String::from("u32 count, const u64* key"), String::new());
    for (nth, load) in chain.loads.iter().enumerate() {
        let element = type_name(load.dtype);
        _ = write!(parameters, ", const {element}* in{nth}");
        let index = if is_repeated(load, chain) {
            _ = write!(parameters, ", u32 run{nth}, u32 period{nth}");
            format!("i / run{nth} % period{nth}")
        } else {
            if load.count == chain.count { "i" } else { "0" }.into()
        };
        _ = writeln!(body, "        const {element} x{nth} = in{nth}[{index}];");
    }
    streams(chain).for_each(|(nth, _)| _ = write!(parameters, ", u64 stream{nth}"));
    for (nth, link) in chain.links.iter().enumerate() {
        let element = type_name(link.instruction.output.dtype);
        _ = writeln!(body, "        const {element} y{nth} = {};", expression(nth, link));
        if link.is_stored {
            _ = write!(parameters, ", {element}* out{nth}");
            _ = writeln!(body, "        out{nth}[i] = y{nth};");
        }
    }
    format!("KERNEL {NAME}({parameters}) {{\n    FOR_EACH(i, count) {{\n{body}    }}\n}}\n")
}

/// A call of one of the functions in elementwise.cu.
fn expression(nth: usize, link: &Link) -> String {
    let function = match &link.instruction.kernel {
        Kernel::Unary(function) => format!("{function:?}"),
        Kernel::Binary(function) => format!("{function:?}"),
        Kernel::Compare(function) => format!("{function:?}"),
        Kernel::Select => "select".into(),
        Kernel::ReluGradient => "relu_gradient".into(),
        Kernel::Gelu { approximate } => format!("gelu<{approximate}>"),
        Kernel::GeluGradient { approximate } => format!("gelu_gradient<{approximate}>"),
        Kernel::Cast => format!("to_{}", type_name(link.instruction.output.dtype)),
        Kernel::Random { distribution, .. } => {
            return format!("op_{distribution:?}(key_at(*key, stream{nth}), i)").to_lowercase();
        }
        other => unreachable!("{other:?} is not elementwise"),
    };
    let operands = link.operands.iter().map(|operand| match operand {
        Operand::Load(nth) => format!("x{nth}"),
        Operand::Link(nth) => format!("y{nth}"),
    });
    format!("op_{}({})", function.to_lowercase(), operands.collect::<Vec<_>>().join(", "))
}
