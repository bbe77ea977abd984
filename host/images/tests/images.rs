//! Tests of decoding and resizing.

use std::io::Cursor;

use image::{ImageFormat, RgbImage};
use trainer_core::Tensor;
use trainer_images::{Filter, decode, resize};

fn red_and_blue() -> Vec<u8> {
    let mut png = Cursor::new(Vec::new());
    let image = RgbImage::from_raw(2, 1, vec![255, 0, 0, 0, 0, 255]).unwrap();
    image.write_to(&mut png, ImageFormat::Png).unwrap();
    png.into_inner()
}

#[test]
fn decodes_to_planes_and_resizes_them() {
    let image = decode(&red_and_blue(), 3, 100).unwrap();
    assert_eq!(image, Tensor::new::<u8>([3, 1, 2], vec![255, 0, 0, 0, 0, 255]).unwrap());
    let grey = decode(&red_and_blue(), 1, 100).unwrap();
    let wide = resize(&grey, [1, 4], Filter::Nearest, 100).unwrap();
    assert_eq!(wide, Tensor::new::<u8>([1, 1, 4], vec![76, 76, 29, 29]).unwrap());
}

#[test]
fn colours_resize_as_their_planes_do() {
    let mut random = trainer_core::Key(1).stream();
    let planes: Vec<_> = (0..3 * 37 * 53).map(|_| random.below(256) as u8).collect();
    let filter = Filter::Bilinear;
    for size in [[20, 31], [64, 90], [37, 8]] {
        let resize = |channels, planes: &[u8]| {
            let image = Tensor::new([channels, 37, 53], planes.to_vec()).unwrap();
            resize(&image, size, filter, 10_000).unwrap().values::<u8>().unwrap().to_vec()
        };
        let apart: Vec<_> = planes.chunks(37 * 53).flat_map(|plane| resize(1, plane)).collect();
        assert_eq!(resize(3, &planes), apart);
    }
}

#[test]
fn refuses_what_is_too_large_or_no_image() {
    assert!(decode(&red_and_blue(), 3, 1).unwrap_err().message.contains("limits.image_pixels"));
    assert!(decode(b"plain text", 3, 100).is_err());
}
