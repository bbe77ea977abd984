//! Matmuls as calls of cuBLASLt, with as much of their epilogues as it can do.

use trainer_core::op::{Binary, Unary};
use trainer_core::{DType, Result, ensure};
use trainer_graph::{Axis, Chain, Function, Instruction, Kernel, Link, Matmul, Operand, View};

use super::Compiler;
use crate::blas::{Activation, Gemm, Matrices};
use crate::operation::Call;
use crate::slice::Typed;

impl Compiler<'_> {
    pub(super) fn matmul(
        &mut self,
        product: Matmul,
        from: &[Typed],
        to: Typed,
        epilogue: &mut Option<&Instruction>,
    ) -> Result<()> {
        let Matmul { batch, rows, depth, columns, transposed, accumulates } = product;
        let matrices = [
            Matrices::dense(from[0], rows, depth, transposed[0]),
            Matrices::dense(from[1], depth, columns, transposed[1]),
            Matrices::dense(to, rows, columns, false),
        ];
        let plain = Gemm {
            addend: accumulates.then_some(to.at),
            ..Gemm::new([batch, rows, depth, columns], matrices, self.target.precision)
        };
        let biased = Gemm { bias: from.get(2).map(|bias| bias.at), ..plain };
        if let Some(whole) =
            epilogue.filter(|_| batch == 1).and_then(|it| self.with_epilogue(biased, it))
            && (self.target.supports)(&whole)?
        {
            *epilogue = None;
            return self.gemm(whole);
        }
        match from.get(2) {
            Some(&bias) if !(self.target.supports)(&biased)? => {
                self.gemm(plain).map(|()| self.add_bias(to, bias, epilogue))
            }
            _ => self.gemm(biased),
        }
    }

    /// If the epilogue is one that cuBLASLt has: ReLU, GELU by tanh, or a residual.
    fn with_epilogue(&self, mut gemm: Gemm, epilogue: &Instruction) -> Option<Gemm> {
        let (Kernel::Chain(chain), [from, to]) = (&epilogue.kernel, self.operands(epilogue)) else {
            return None;
        };
        let ([Link { function, operands, .. }], &[to]) = (&chain.links[..], &to[..]) else {
            return None;
        };
        let product = std::mem::replace(&mut gemm.matrices[2].values, to);
        let are_alike = from.iter().chain([&to]).all(|it| it.element == product.element);
        if !are_alike
            || operands.len() != from.len()
            || !chain.loads.iter().all(|view| view.is_whole(to.count()))
        {
            return None;
        }
        // The chain stores over the product unless something else still needs that.
        match (*function, to == product) {
            (Function::Unary(Unary::Relu), true) => gemm.activation = Some(Activation::Relu),
            (Function::Gelu { approximate: true }, is_spent) => {
                gemm.activation = Some(Activation::Gelu((!is_spent).then_some(product.at)));
            }
            (Function::Binary(Binary::Add), true) if gemm.addend.is_none() => {
                gemm.addend = Some(from.into_iter().find(|&it| it != product)?.at);
            }
            _ => return None,
        }
        Some(gemm)
    }

    pub(super) fn gemm(&mut self, gemm: Gemm) -> Result<()> {
        ensure!((self.target.supports)(&gemm)?, "cuBLAS has no way to multiply these matrices");
        self.calls.push(Call::Gemm(gemm));
        Ok(())
    }

    /// Adds a bias to each row of a product, in the same pass as its epilogue, if it has one.
    pub(super) fn add_bias(
        &mut self,
        product: Typed,
        bias: Typed,
        epilogue: &mut Option<&Instruction>,
    ) {
        let count = product.count();
        let (mut chain, [mut from, mut to]) = match epilogue.take() {
            Some(it @ Instruction { kernel: Kernel::Chain(chain), .. }) => {
                (chain.clone(), self.operands(it))
            }
            _ => (
                Chain { count, loads: vec![View::whole(count)], ..Chain::default() },
                [vec![product], Vec::new()],
            ),
        };
        let unbiased = Operand::Load(
            from.iter().position(|&it| it == product).expect("an epilogue reads its product"),
        );
        let mut links =
            vec![(Function::Binary(Binary::Add), vec![unbiased, Operand::Load(from.len())])];
        links.extend(product.is_bf16().then(|| (Function::Round, vec![Operand::Link(0)])));
        let (added, biased) = (links.len(), Operand::Link(links.len() - 1));
        for operand in
            chain.links.iter_mut().flat_map(|link| &mut link.operands).chain(&mut chain.stores)
        {
            match operand {
                Operand::Link(nth) => *nth += added,
                load if *load == unbiased => *load = biased,
                Operand::Load(_) => {}
            }
        }
        chain.links.splice(
            ..0,
            links.into_iter().map(|(function, operands)| Link {
                function,
                operands,
                dtype: DType::Float32,
            }),
        );
        chain
            .loads
            .push(View::new(0, [Axis::new(count / bias.count(), 0), Axis::new(bias.count(), 1)]));
        from.push(bias);
        if !to.iter().any(|it| it.at == product.at) {
            chain.stores.push(biased);
            to.push(product);
        }
        self.chain(&chain, &from, &to);
    }
}
