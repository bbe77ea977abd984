//! Works out a node that follows from constants alone, as a causal mask does.

use std::collections::HashMap;
use std::rc::Rc;

use trainer_core::op::{Binary, Compare, Op as CoreOp, Unary};
use trainer_core::{DType, Element, with_elements};

use crate::ir::{Id, Ir, Op};
use crate::strided::{Strided, broadcast_together, row_major};
use crate::tape::Source;

/// The most elements and nodes that are worked through for one answer.
const MOST_ELEMENTS: usize = 1 << 27;
const MOST_NODES: usize = 256;
/// Float32 holds every whole number up to this.
const EXACT: f32 = (1 << 24) as f32;

#[derive(Clone)]
pub(super) struct Constant {
    values: Rc<[f32]>,
    pub layout: Strided,
}

impl Constant {
    pub fn of(ir: &Ir, id: Id) -> Option<Self> {
        Evaluator { ir, elements: MOST_ELEMENTS, nodes: MOST_NODES, known: HashMap::new() }.node(id)
    }

    /// In row-major order.
    pub fn elements(&self, layout: Strided) -> impl Iterator<Item = f32> {
        layout.view(&row_major(layout.rank())).places().map(|at| self.values[at])
    }
}

/// With what is left of its budget.
struct Evaluator<'a> {
    ir: &'a Ir,
    elements: usize,
    nodes: usize,
    known: HashMap<Id, Constant>,
}

impl Evaluator<'_> {
    fn node(&mut self, id: Id) -> Option<Constant> {
        if !self.known.contains_key(&id) {
            let constant = self.compute(id)?;
            self.known.insert(id, constant);
        }
        self.known.get(&id).cloned()
    }

    fn compute(&mut self, id: Id) -> Option<Constant> {
        self.nodes = self.nodes.checked_sub(1)?;
        let (node, ir) = (&self.ir[id], self.ir);
        if let Op::Source(Source::Constant(nth)) = node.op {
            self.elements = self.elements.checked_sub(ir.constants[nth].count())?;
            let values = with_elements!(&ir.constants[nth].elements, all => {
                all.iter().map(|it| it.to_f64() as f32).collect()
            });
            return self.checked(id, Constant { values, layout: Strided::row_major(&node.shape) });
        }
        let (op, inputs) = ir.core(id)?;
        let inputs = inputs.iter().map(|&input| self.node(input)).collect::<Option<Vec<_>>>()?;
        let (x, is_float) = (inputs.first()?.clone(), node.element.dtype() == DType::Float32);
        let layout = match *op {
            CoreOp::Permute { ref axes } => x.layout.permuted(axes),
            CoreOp::Broadcast { ref shape } => x.layout.broadcast(shape),
            CoreOp::Slice { axis, start, count, step } => x.layout.sliced(axis, start, count, step),
            CoreOp::Reshape { ref shape } => match x.layout.reshaped(shape) {
                Some(layout) => layout,
                None => return self.concat(id, &inputs, 0),
            },
            CoreOp::Concat { axis } => return self.concat(id, &inputs, axis),
            CoreOp::Pad { axis, before, after, value } if is_float || value.fract() == 0.0 => {
                let [before, after] = [before, after].map(|size| {
                    let mut shape = node.shape.clone();
                    shape[axis] = size;
                    Constant {
                        values: [value].into(),
                        layout: Strided::row_major(&[]).broadcast(&shape),
                    }
                });
                return self.concat(id, &[before, x, after], axis);
            }
            CoreOp::Take { axis } => return self.take(id, &x, &inputs[1], axis),
            _ => return self.elementwise(id, op, &inputs),
        };
        Some(Constant { layout, ..x })
    }

    fn concat(&mut self, id: Id, parts: &[Constant], axis: usize) -> Option<Constant> {
        let (shape, mut values) = (&self.ir[id].shape, Vec::new());
        let (layout, rows) = (Strided::row_major(shape), shape[..axis].iter().product());
        self.elements = self.elements.checked_sub(layout.count())?;
        let parts = parts.iter().filter(|it| it.layout.count() > 0);
        let mut parts = Vec::from_iter(parts.map(|it| (it.elements(it.layout), it.layout.count())));
        for _ in 0..rows {
            parts.iter_mut().for_each(|(part, count)| values.extend(part.take(*count / rows)));
        }
        self.checked(id, Constant { values: values.into(), layout })
    }

    /// An index out of range is left for the step to report.
    fn take(&mut self, id: Id, x: &Constant, indices: &Constant, axis: usize) -> Option<Constant> {
        let (layout, shape) = (Strided::row_major(&self.ir[id].shape), x.layout.shape());
        self.elements = self.elements.checked_sub(layout.count() + x.layout.count())?;
        let (all, inner) =
            (Vec::from_iter(x.elements(x.layout)), shape[axis + 1..].iter().product::<usize>());
        let mut values = Vec::new();
        for block in all.chunks(Some(shape[axis] * inner).filter(|&it| it > 0)?) {
            for index in indices.elements(indices.layout) {
                values.extend(block.chunks(inner).nth(usize::try_from(index as i64).ok()?)?);
            }
        }
        Some(Constant { values: values.into(), layout })
    }

    fn elementwise(&mut self, id: Id, op: &CoreOp, inputs: &[Constant]) -> Option<Constant> {
        let is_float = self.ir[id].element.dtype() == DType::Float32;
        let function: fn([f32; 3]) -> f32 = match *op {
            CoreOp::Cast { .. }
                if is_float || inputs[0].values.iter().all(|it| it.fract() == 0.0) =>
            {
                |[x, ..]| x
            }
            CoreOp::Unary { function: Unary::Neg } => |[x, ..]| -x,
            CoreOp::Select => |[condition, a, b]| if condition != 0.0 { a } else { b },
            CoreOp::Binary { function } => match function {
                Binary::Add => |[a, b, _]| a + b,
                Binary::Sub => |[a, b, _]| a - b,
                Binary::Mul => |[a, b, _]| a * b,
                Binary::Maximum => |[a, b, _]| a.max(b),
                Binary::Minimum => |[a, b, _]| a.min(b),
                Binary::Div | Binary::Pow => return None,
            },
            CoreOp::Compare { function } => match function {
                Compare::Eq => |[a, b, _]| f32::from(a == b),
                Compare::Ne => |[a, b, _]| f32::from(a != b),
                Compare::Lt => |[a, b, _]| f32::from(a < b),
                Compare::Le => |[a, b, _]| f32::from(a <= b),
                Compare::Gt => |[a, b, _]| f32::from(a > b),
                Compare::Ge => |[a, b, _]| f32::from(a >= b),
            },
            _ => return None,
        };
        let mut layouts = Vec::from_iter(inputs.iter().map(|it| it.layout));
        let (shape, count) = (broadcast_together(&mut layouts), layouts[0].count());
        self.elements = self.elements.checked_sub(count)?;
        let mut operands =
            Vec::from_iter(inputs.iter().zip(&layouts).map(|(it, &own)| it.elements(own)));
        let mut next = |nth: usize| operands.get_mut(nth).and_then(Iterator::next).unwrap_or(0.0);
        let values = (0..count).map(|_| function([0, 1, 2].map(&mut next))).collect();
        let layout = Strided::row_major(&layouts[0].shape()).broadcast(&shape);
        self.checked(id, Constant { values, layout })
    }

    /// Gives up on NaN, and on whole numbers that would round or wrap around.
    fn checked(&self, id: Id, constant: Constant) -> Option<Constant> {
        let range = match self.ir[id].element.dtype() {
            DType::Float32 => f32::NEG_INFINITY..=f32::INFINITY,
            DType::Int64 => 1.0 - EXACT..=EXACT - 1.0,
            DType::Uint8 => 0.0..=255.0,
        };
        constant.values.iter().all(|it| range.contains(it)).then_some(constant)
    }
}
