//! A strided view of a value, and the ways to move its elements.

use std::ops::Deref;

use super::{Program, Tape, Value, Work};
use crate::strided::{Strided, row_major};
use crate::{Axis, ElementType, Function, Kernel, Lines};

#[derive(Clone, Copy)]
pub(crate) struct Tensor<'t> {
    pub tape: &'t Tape,
    pub value: Value,
    pub layout: Strided,
}

impl Deref for Tensor<'_> {
    type Target = Strided;

    fn deref(&self) -> &Strided {
        &self.layout
    }
}

impl<'t> Tensor<'t> {
    pub fn element(self) -> ElementType {
        self.tape.info(self.value).element
    }

    /// That of a weight is float32, even where the weight has been cast.
    pub fn gradient_element(self) -> ElementType {
        if self.tape.info(self.value).is_static { ElementType::Float32 } else { self.element() }
    }

    /// The elements of the buffer that it lies in.
    pub fn buffer_count(self) -> usize {
        self.tape.info(self.value).count
    }

    pub fn with_layout(self, layout: Strided) -> Self {
        Self { layout, ..self }
    }

    pub fn permute(self, axes: &[usize]) -> Self {
        self.with_layout(self.permuted(axes))
    }

    /// Swaps the last two dimensions.
    pub fn transposed(self) -> Self {
        let mut axes = row_major(self.rank());
        axes.swap(self.rank() - 2, self.rank() - 1);
        self.permute(&axes)
    }

    pub fn narrow(self, axis: usize, start: usize, count: usize) -> Self {
        self.with_layout(self.sliced(axis, start, count, 1))
    }

    pub fn broadcast(self, shape: &[usize]) -> Self {
        self.with_layout(self.layout.broadcast(shape))
    }

    pub fn reshape(self, shape: &[usize]) -> Self {
        match self.reshaped(shape) {
            Some(layout) => self.with_layout(layout),
            None => self.contiguous().with_layout(Strided::row_major(shape)),
        }
    }

    /// Whether it is all of its buffer, in this order.
    pub fn is_dense(self, order: &[usize]) -> bool {
        self.view(order).is_whole(self.buffer_count())
    }

    /// In a buffer of its own.
    pub fn copy(self, order: &[usize], element: ElementType) -> Self {
        let (work, input) = (Work::Map(Function::Cast), (self.value, self.view(order)));
        let made = self.tape.push(work, vec![input], &[(element, self.count())]);
        self.tape.tensor(made[0], Strided::dense(&self.shape(), order))
    }

    /// As a kernel takes it, which needs no copy if it lies that way already.
    pub fn stored(self, order: &[usize], element: ElementType) -> Self {
        if self.is_dense(order) && self.element() == element {
            return self.with_layout(Strided::dense(&self.shape(), order));
        }
        match self.before_cast() {
            stored if stored.value == self.value => self.copy(order, element),
            stored => stored.stored(order, element),
        }
    }

    pub fn dense(self, order: &[usize]) -> Self {
        self.stored(order, self.element())
    }

    pub fn contiguous(self) -> Self {
        self.dense(&row_major(self.rank()))
    }

    /// The weight that this one is a cast of, so that a cast and a transpose make one pass.
    fn before_cast(self) -> Self {
        let program = self.tape.program.borrow();
        let (maker, own) = (program.maker(self.value), program[self.value]);
        match &maker.inputs[..] {
            [(value, view)]
                if maker.work == Work::Map(Function::Cast)
                    && own.is_static
                    && (own.element == ElementType::BFloat16 || self.is_widened(&program))
                    && view.is_whole(program[*value].count) =>
            {
                Self { value: *value, ..self }
            }
            _ => self,
        }
    }

    /// If it is a frozen tensor that was cast to float32, that as it is stored.
    pub fn before_widening(self) -> Self {
        let is_widened = self.is_widened(&self.tape.program.borrow());
        if is_widened { self.before_cast() } else { self }
    }

    fn is_widened(self, program: &Program) -> bool {
        let is_half = |value: Value| {
            matches!(program.maker(value).work, Work::Source(_)) && program[value].element.is_half()
        };
        matches!(program.maker(self.value).inputs[..], [(input, _)] if is_half(input))
            && program[self.value].element == ElementType::Float32
    }

    /// If it is a weight, it is made once a step, and not for each micro-batch.
    pub fn hoisted(self) -> Self {
        self.tape.hoist(self.value);
        self
    }

    /// In the order of `other`, so that work on both reads neither across its strides.
    pub fn ordered_like(self, other: Self) -> Self {
        let (order, own) = (other.order(), self.view(&self.order()));
        let is_broadcast = own.distinct() < self.count();
        if is_broadcast || self.view(&order) == own { self } else { self.dense(&order) }
    }

    /// Its lines along a dimension, if it is dense in `order`.
    pub fn lines(self, order: &[usize], axis: usize) -> Lines {
        let position = order.iter().position(|&it| it == axis).expect("an order has every axis");
        Lines::along(&self.permuted(order).shape(), position)
    }

    /// A tensor of `size` along a dimension, with this one in a slice of it, and `fill` elsewhere.
    pub fn place(self, axis: usize, size: usize, (start, step): (usize, isize), fill: f32) -> Self {
        let (order, mut shape) = (self.order(), self.shape());
        let count = std::mem::replace(&mut shape[axis], size);
        if count == size {
            return self.with_layout(self.sliced(axis, start, count, step));
        }
        let layout = Strided::dense(&shape, &order);
        let kernel = Kernel::Place(layout.sliced(axis, start, count, step).view(&order));
        let inputs = [self.dense(&order), self.tape.scalar(self.element(), fill)];
        self.tape.run_into(kernel, &inputs, self.element(), layout)
    }

    /// The result lies as the largest part does.
    pub fn concat(parts: &[Self], axis: usize, element: ElementType) -> Self {
        let mut axes = parts[0].axes().to_vec();
        axes[axis].count = parts.iter().map(|part| part.size(axis)).sum();
        if let Some(whole) = Self::rejoined(parts, axis, axes.clone()) {
            return whole.to(element);
        }
        let largest = parts.iter().rev().max_by_key(|it| it.view(&it.order()).distinct());
        let order = largest.expect("there is a part").order();
        let layout = Strided::dense(&Vec::from_iter(axes.iter().map(|it| it.count)), &order);
        let rows = parts[0].with_layout(layout).lines(&order, axis).outer;
        let parts = Vec::from_iter(parts.iter().map(|part| part.stored(&order, element)));
        parts[0].tape.run_into(Kernel::Concat { rows }, &parts, element, layout)
    }

    /// The view that has the parts as its slices, if they lie in one buffer that way.
    fn rejoined(parts: &[Self], axis: usize, mut axes: Vec<Axis>) -> Option<Self> {
        let first = parts[0];
        if let Some(second) = parts.get(1).filter(|_| first.size(axis) == 1) {
            axes[axis].stride = second.offset as isize - first.offset as isize;
        }
        let (whole, order) = (Strided::new(first.offset, axes), row_major(first.rank()));
        let mut start = 0;
        let are_slices = parts.iter().all(|part| {
            let slice = whole.sliced(axis, start, part.size(axis), 1);
            start += part.size(axis);
            part.value == first.value && part.view(&order) == slice.view(&order)
        });
        are_slices.then(|| first.with_layout(whole))
    }
}
