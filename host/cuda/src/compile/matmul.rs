//! Matmuls as calls of cuBLAS.

use trainer_core::Result;
use trainer_graph::{Matmul, Precision, View};

use super::Compiler;
use crate::blas::{Gemm, Matrices};
use crate::operation::Call;
use crate::slice::Slice;

impl Compiler<'_> {
    pub(crate) fn matmul(&mut self, to: Slice, from: &[Slice], product: Matmul) -> Result<()> {
        let Matmul { batch, rows, depth, columns, transposed } = product;
        let (left, right) = (self.factor(from[0])?, self.factor(from[1])?);
        self.gemm(
            [batch, rows, depth, columns],
            [
                Matrices::dense(left, rows, depth, transposed[0]),
                Matrices::dense(right, depth, columns, transposed[1]),
                Matrices::dense(to, rows, columns, false),
            ],
        )?;
        from.get(2).map_or(Ok(()), |&bias| self.add_bias(to, bias, batch * rows, columns))
    }

    /// These floats, in the type that matmuls take.
    pub(crate) fn factor(&mut self, floats: Slice) -> Result<Slice> {
        if self.target.precision != Precision::Bf16 {
            return Ok(floats);
        }
        let count = floats.bytes / size_of::<f32>();
        let narrow = self.scratch(count * size_of::<u16>());
        self.along("read_view_to_bf16", narrow, floats, &View::whole(count)).map(|()| narrow)
    }

    pub(crate) fn gemm(&mut self, sizes: [usize; 4], matrices: [Matrices; 3]) -> Result<()> {
        self.push(Call::Gemm(Gemm { sizes, matrices, precision: self.target.precision }))
    }
}
