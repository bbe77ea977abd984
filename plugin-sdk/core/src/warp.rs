//! An affine map of an image, which the host lends to plugins.

use crate::{Element, Elements, Result, Tensor, bail, ensure};

/// `matrix` takes the centre of a pixel of the result to its place in `image`, as two rows of
/// three.
pub fn warp(image: &Tensor, matrix: &[f64], is_bilinear: bool, fill: f32) -> Result<Tensor> {
    let &[1 | 3, height @ (1..), width @ (1..)] = &image.shape[..] else {
        bail!("expected an image of [1 or 3, height, width], found {:?}", image.shape);
    };
    let Ok(matrix) = <[f64; 6]>::try_from(matrix) else { bail!("a matrix has 6 numbers") };
    ensure!(matrix.iter().all(|it| it.is_finite()), "the matrix is not finite");
    let map = Map { matrix, height, width };
    let elements = match (&image.elements, is_bilinear) {
        (Elements::Uint8(old), false) => u8::wrap(map.nearest(old, fill as u8)),
        (Elements::Uint8(old), true) => u8::wrap(map.bilinear(old, fill, |it| (it + 0.5) as u8)),
        (Elements::Float32(old), false) => f32::wrap(map.nearest(old, fill)),
        (Elements::Float32(old), true) => f32::wrap(map.bilinear(old, fill, |it| it)),
        (Elements::Int64(_), _) => bail!("an image is uint8 or float32"),
    };
    Ok(Tensor { shape: image.shape.clone(), elements })
}

struct Map {
    matrix: [f64; 6],
    height: usize,
    width: usize,
}

impl Map {
    /// Where each pixel of a row comes from.
    fn sources(&self, row: usize) -> impl Iterator<Item = [f64; 2]> {
        let ([a, b, c, d, e, f], y) = (self.matrix, row as f64 + 0.5);
        let centres = (0..self.width as i32).map(|column| f64::from(column) + 0.5);
        centres.map(move |x| [a * x + (b * y + c), d * x + (e * y + f)])
    }

    /// The pixel that holds a point. Outside the image it is past the end of a plane.
    fn place(&self, [x, y]: [f64; 2]) -> usize {
        let is_inside =
            (0.0..self.width as f64).contains(&x) && (0.0..self.height as f64).contains(&y);
        if is_inside { y as i32 as usize * self.width + x as i32 as usize } else { usize::MAX }
    }

    fn nearest<T: Copy>(&self, old: &[T], fill: T) -> Vec<T> {
        let source = |point| self.place(point);
        self.resample(old, fill, source, |plane, &at| plane.get(at).copied().unwrap_or(fill))
    }

    fn bilinear<T: Copy + Into<f32>>(
        &self,
        old: &[T],
        fill: f32,
        round: impl Fn(f32) -> T,
    ) -> Vec<T> {
        let source = |[x, y]: [f64; 2]| {
            let corners = [[-0.5, -0.5], [0.5, -0.5], [-0.5, 0.5], [0.5, 0.5]];
            // Further out, all four corners are outside.
            let shares = [x, y].map(|it| it + 1.5).map(|it| (it - f64::from(it as i32)) as f32);
            (corners.map(|[across, down]| self.place([x + across, y + down])), shares)
        };
        self.resample(old, round(fill), source, |plane, (places, [across, down])| {
            let [a, b, c, d] = places.map(|at| plane.get(at).map_or(fill, |&it| it.into()));
            let (upper, lower) = (a + (b - a) * across, c + (d - c) * across);
            round(upper + (lower - upper) * down)
        })
    }

    /// A row's sources are worked out once, for all channels.
    fn resample<T: Copy, S>(
        &self,
        old: &[T],
        fill: T,
        source: impl Fn([f64; 2]) -> S,
        read: impl Fn(&[T], &S) -> T,
    ) -> Vec<T> {
        let (mut new, mut sources, area) =
            (vec![fill; old.len()], Vec::new(), self.height * self.width);
        for row in 0..self.height {
            sources.clear();
            sources.extend(self.sources(row).map(&source));
            for (plane, into) in old.chunks(area).zip(new.chunks_mut(area)) {
                let pixels = into[row * self.width..].iter_mut().zip(&sources);
                pixels.for_each(|(pixel, source)| *pixel = read(plane, source));
            }
        }
        new
    }
}
