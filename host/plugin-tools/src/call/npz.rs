//! Arrays as NumPy's `savez` writes them.

use std::io::{Cursor, Read, Write};

use npyz::{AutoSerialize, DType, NpyFile, Order, TypeChar, WriteOptions, WriterBuilder};
use trainer_base::limits::Size;
use trainer_core::{
    Element, Error, Named, Result, Tensor, TensorType, bail, ensure, with_elements,
};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::arrays::{Array, Arrays};

pub fn encode(Arrays(all): &Arrays) -> Result<Vec<u8>> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, array) in all {
        zip.start_file(format!("{name}.npy"), options)?;
        match array {
            Array::Tensor(it) => {
                with_elements!(&it.elements, all => write(&mut zip, &it.shape, all))?
            }
            Array::Float64(shape, values) => write(&mut zip, shape, values)?,
            Array::Texts(texts) => {
                let longest = texts.iter().map(|it| it.chars().count()).fold(1, usize::max);
                let dtype = DType::Plain(format!("<U{longest}").parse()?);
                let options = WriteOptions::<str>::new().dtype(dtype).shape(&[texts.len() as u64]);
                let mut writer = options.writer(&mut zip).begin_nd()?;
                texts.iter().try_for_each(|text| writer.push(text))?;
                writer.finish()?;
            }
        }
    }
    Ok(zip.finish()?.into_inner())
}

fn write<T: AutoSerialize + Copy>(to: impl Write, shape: &[usize], values: &[T]) -> Result<()> {
    let shape = Vec::from_iter(shape.iter().map(|&size| size as u64));
    let mut writer = WriteOptions::new().default_dtype().shape(&shape).writer(to).begin_nd()?;
    writer.extend(values.iter().copied())?;
    Ok(writer.finish()?)
}

/// Floats become float32, and integers other than bytes int64. All of it must fit in `most`.
pub fn decode(bytes: &[u8], most: Size) -> Result<Named<Tensor>> {
    let (mut zip, mut all, mut room) =
        (ZipArchive::new(Cursor::new(bytes))?, Vec::new(), most.bytes());
    for nth in 0..zip.len() {
        let member = zip.by_index(nth)?;
        let Some(name) = member.name().strip_suffix(".npy").map(String::from) else { continue };
        let read = || {
            let file = NpyFile::new(member)?;
            let like =
                TensorType::float(Vec::from_iter(file.shape().iter().map(|&size| size as usize)));
            like.check()?;
            let left = room.checked_sub(like.bytes());
            room = left
                .ok_or_else(|| Error::new(format!("it is past {most} (limits.plugin_result)")))?;
            tensor(file, like.shape)
        };
        let tensor = read().map_err(|error: Error| error.at(format_args!("`{name}`")))?;
        all.push((name, tensor));
    }
    Ok(all)
}

fn tensor(file: NpyFile<impl Read>, shape: Vec<usize>) -> Result<Tensor> {
    fn read<From: npyz::Deserialize, To: Element>(
        file: NpyFile<impl Read>,
        shape: Vec<usize>,
        convert: fn(From) -> To,
    ) -> Result<Tensor> {
        let (is_transposed, strides) = (file.order() == Order::Fortran, file.strides().to_vec());
        let values = Vec::from_iter(file.into_vec()?.into_iter().map(convert));
        if !is_transposed {
            return Tensor::new(shape, values);
        }
        let stored_at = |mut place: usize| {
            let axes = shape.iter().zip(&strides).rev().map(|(size, &stride)| {
                let along = place % size;
                place /= size;
                along * stride as usize
            });
            axes.sum::<usize>()
        };
        Tensor::new(&*shape, (0..values.len()).map(|place| values[stored_at(place)]).collect())
    }
    let dtype = file.dtype();
    let DType::Plain(plain) = &dtype else { bail!("it holds records, not numbers") };
    ensure!(!file.uses_pickled_array(), "it holds Python objects, not numbers");
    match (plain.type_char(), plain.size_field()) {
        (TypeChar::Float, 4) => read(file, shape, |it: f32| it),
        (TypeChar::Float, 8) => read(file, shape, |it: f64| it as f32),
        (TypeChar::Int, 4) => read(file, shape, |it: i32| i64::from(it)),
        (TypeChar::Int, 8) => read(file, shape, |it: i64| it),
        (TypeChar::Uint, 1) => read(file, shape, |it: u8| it),
        (TypeChar::Bool, 1) => read(file, shape, |it: bool| u8::from(it)),
        _ => bail!("it is of {plain}; save it as float32, int64 or uint8"),
    }
}
