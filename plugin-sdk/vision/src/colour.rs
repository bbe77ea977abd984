//! Brightness, as torchvision reckons it.

/// The grey of each pixel of one plane, or of three.
pub fn grey(pixels: &[u8], channels: usize) -> Vec<u8> {
    if channels == 1 {
        return pixels.to_vec();
    }
    let (red, rest) = pixels.split_at(pixels.len() / 3);
    let (green, blue) = rest.split_at(red.len());
    let weigh = |((&r, &g), &b)| {
        (0.2989 * f32::from(r) + 0.587 * f32::from(g) + 0.114 * f32::from(b)) as u8
    };
    red.iter().zip(green).zip(blue).map(weigh).collect()
}
