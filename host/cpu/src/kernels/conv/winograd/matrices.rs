//! The transforms of Winograd's minimal filtering, as Toom and Cook construct them: polynomials are
//! evaluated at some points and at infinity, multiplied there, and interpolated.

/// The longest side of a tile. Longer ones lose too many digits.
pub(super) const SIDE: usize = 6;

pub(super) type Matrix = [[f32; SIDE]; SIDE];

/// A matrix of `TO` rows and `FROM` columns, which is known when the code is compiled.
pub(super) trait Transform {
    const FROM: usize;
    const TO: usize;
    const MATRIX: Matrix;
}

/// Each of these takes `M` by `M` outputs of a kernel of `R` by `R` to a tile, or back.
pub(super) struct Pixels<const M: usize, const R: usize>;
pub(super) struct Taps<const M: usize, const R: usize>;
pub(super) struct Outputs<const M: usize, const R: usize>;
pub(super) struct Back<T>(T);

/// Points near 1 in size keep the rounding error small.
const fn points(side: usize) -> [f64; SIDE - 1] {
    if side == 6 { [0.0, 0.625, -0.625, 1.5, -1.5] } else { [0.0, 1.0, -1.0, 2.0, 0.0] }
}

/// The coefficients of the polynomial whose roots are the finite points, but for one.
const fn vanishing(side: usize, spared: usize) -> [f64; SIDE] {
    let (mut terms, mut root) = ([0.0; SIDE], 0);
    terms[0] = 1.0;
    while root < side - 1 {
        let mut power = if root == spared { 0 } else { SIDE };
        while power > 0 {
            power -= 1;
            let lower = if power > 0 { terms[power - 1] } else { 0.0 };
            terms[power] = lower - points(side)[root] * terms[power];
        }
        root += 1;
    }
    terms
}

/// Evaluates a polynomial of so many `terms` at each point. If `is_scaled`, each value is divided by
/// what the point's own [`vanishing`] polynomial has there.
const fn evaluation(side: usize, terms: usize, is_scaled: bool) -> Matrix {
    let (mut matrix, mut row) = ([[0.0; SIDE]; SIDE], 0);
    matrix[side - 1][terms - 1] = 1.0;
    while row < side - 1 {
        let (point, mut value, mut at) = (points(side)[row], 1.0, 0);
        while is_scaled && at < side - 1 {
            value /= if at == row { 1.0 } else { point - points(side)[at] };
            at += 1;
        }
        at = 0;
        while at < terms {
            (matrix[row][at], value) = (value as f32, value * point);
            at += 1;
        }
        row += 1;
    }
    matrix
}

impl<const M: usize, const R: usize> Transform for Pixels<M, R> {
    const FROM: usize = M + R - 1;
    const TO: usize = M + R - 1;
    const MATRIX: Matrix = {
        let (mut matrix, mut at) = ([[0.0; SIDE]; SIDE], 0);
        while at < Self::TO * SIDE {
            matrix[at / SIDE][at % SIDE] = vanishing(Self::TO, at / SIDE)[at % SIDE] as f32;
            at += 1;
        }
        matrix
    };
}

impl<const M: usize, const R: usize> Transform for Taps<M, R> {
    const FROM: usize = R;
    const TO: usize = M + R - 1;
    const MATRIX: Matrix = evaluation(Self::TO, R, true);
}

impl<const M: usize, const R: usize> Transform for Outputs<M, R> {
    const FROM: usize = M;
    const TO: usize = M + R - 1;
    const MATRIX: Matrix = evaluation(Self::TO, M, false);
}

impl<T: Transform> Transform for Back<T> {
    const FROM: usize = T::TO;
    const TO: usize = T::FROM;
    const MATRIX: Matrix = {
        let (mut matrix, mut at) = ([[0.0; SIDE]; SIDE], 0);
        while at < SIDE * SIDE {
            matrix[at / SIDE][at % SIDE] = T::MATRIX[at % SIDE][at / SIDE];
            at += 1;
        }
        matrix
    };
}
