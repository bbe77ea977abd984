//! Matmuls, attention, convolution and pooling.

use trainer_core::op::{Binary, Pool};

use super::{Lowering, Order, Shaped};
use crate::tape::{Entry, Source, Value};
use crate::{Convolution, Heads, Kernel, Matmul, Windows};

impl Lowering<'_> {
    pub(super) fn matmul(&mut self) -> Value {
        let (left, right) = (self.inputs[0], self.inputs[1]);
        let (leading, matrix) = self.result.shape.split_at(self.result.shape.len() - 2);
        let (batch, depth) = (leading.iter().product(), left.shape[left.shape.len() - 1]);
        let (rows, columns) = (matrix[0], matrix[1]);
        let product = Matmul { batch, rows, depth, columns, transposed: [false; 2] };

        // One right operand for the whole batch makes one tall matmul.
        if right.shape.iter().rev().skip(2).all(|&size| size == 1) {
            let factors = [left, right].map(|factor| factor.row_major(self.tape));
            let tall = Matmul { batch: 1, rows: batch * rows, ..product };
            return self.kernel(Kernel::Matmul(tall), &factors);
        }
        let factors = [(left, [rows, depth]), (right, [depth, columns])].map(|(factor, matrix)| {
            factor.arranged(self.tape, &[leading, &matrix].concat(), Order::RowMajor)
        });
        self.kernel(Kernel::Matmul(product), &factors)
    }

    /// A matmul plus a bias, as one kernel.
    pub(super) fn biased_product(&mut self) -> Option<Value> {
        let (x, bias) = (self.inputs[0], self.inputs[1]);
        let Entry { source: Source::Kernel(Kernel::Matmul(product)), inputs, .. } =
            &self.tape[x.value]
        else {
            return None;
        };
        let (product, &[left, right]) = (*product, &inputs[..]) else { return None };
        let fits = product.batch == 1 && product.depth > 0 && x.order == Order::RowMajor;
        let is_bias = bias.shape == [product.columns] && x.shape.ends_with(&bias.shape);
        (fits && is_bias).then(|| self.kernel(Kernel::Matmul(product), &[left, right, bias.value]))
    }

    pub(super) fn linear(&mut self) -> Value {
        let (columns, depth) = (self.inputs[1].shape[0], self.inputs[1].shape[1]);
        let rows = self.result.count() / columns;
        let product = Matmul { batch: 1, rows, depth, columns, transposed: [false, true] };
        let inputs: Vec<_> = self.inputs.iter().map(|x| x.row_major(self.tape)).collect();
        self.kernel(Kernel::Matmul(product), &inputs)
    }

    pub(super) fn attention(&mut self, causal: bool) -> Value {
        let (leading, matrix) = self.result.shape.split_at(self.result.shape.len() - 2);
        let (count, keys) = (leading.iter().product(), self.inputs[1].shape[leading.len()]);
        let heads = Heads { count, queries: matrix[0], keys, width: matrix[1], causal };
        let inputs: Vec<_> = self.inputs.iter().map(|x| x.row_major(self.tape)).collect();
        self.kernel(Kernel::Attention(heads), &inputs)
    }

    pub(super) fn conv(
        &mut self,
        stride: [usize; 2],
        padding: [usize; 2],
        dilation: [usize; 2],
        groups: usize,
    ) -> Value {
        let weight = &self.inputs[1].shape;
        let windows = self.windows([weight[2], weight[3]], stride, padding);
        let conv = Convolution { windows, filters: weight[0], dilation, groups };
        let mut inputs = vec![self.inputs[0].in_order(self.tape, Order::ChannelsLast)];
        inputs.extend(self.inputs[1..].iter().map(|x| x.row_major(self.tape)));
        self.kernel(Kernel::Conv(conv), &inputs)
    }

    /// The input's gradient in the convolution that would take the result to the input.
    pub(super) fn transposed_conv(
        &mut self,
        stride: [usize; 2],
        padding: [usize; 2],
        dilation: [usize; 2],
        groups: usize,
    ) -> Value {
        let (x, weight, result) = (self.inputs[0], self.inputs[1], &self.result.shape);
        let [image, output, size] = [result, &x.shape, &weight.shape].map(|it| [it[2], it[3]]);
        let (batch, channels) = (result[0], result[1]);
        let windows = Windows { batch, channels, image, output, size, stride, padding };
        let conv = Convolution { windows, filters: x.shape[1], dilation, groups };
        let inputs = [x.in_order(self.tape, Order::ChannelsLast), weight.row_major(self.tape)];
        let images = self.kernel(Kernel::ConvInputGradient(conv), &inputs);
        let Some(bias) = self.inputs.get(2) else { return images };
        let bias = Shaped::new(bias.value, &[channels, 1, 1], Order::RowMajor);
        let bias = bias.arranged(self.tape, result, Order::ChannelsLast);
        self.tape.binary(Binary::Add, images, bias)
    }

    pub(super) fn pool(
        &mut self,
        function: Pool,
        size: [usize; 2],
        stride: [usize; 2],
        padding: [usize; 2],
    ) -> Value {
        let images = self.inputs[0].in_order(self.tape, Order::ChannelsLast);
        self.kernel(Kernel::Pool(function, self.windows(size, stride, padding)), &[images])
    }

    fn windows(&self, size: [usize; 2], stride: [usize; 2], padding: [usize; 2]) -> Windows {
        let (input, result) = (&self.inputs[0].shape, &self.result.shape);
        let (image, output) = ([input[2], input[3]], [result[2], result[3]]);
        Windows { batch: input[0], channels: input[1], image, output, size, stride, padding }
    }
}
