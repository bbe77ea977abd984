//! Pickles of the model's weights, in the ways that releases of PyTorch spell them.

fn text(text: &str) -> Vec<u8> {
    [&[0x8c, text.len() as u8], text.as_bytes()].concat()
}

fn global(module: &str, name: &str) -> Vec<u8> {
    format!("c{module}\n{name}\n").into_bytes()
}

fn number(number: u8) -> Vec<u8> {
    vec![b'K', number]
}

fn tuple(items: &[Vec<u8>]) -> Vec<u8> {
    [b"(", &items.concat()[..], b"t"].concat()
}

fn call(callee: Vec<u8>, arguments: &[Vec<u8>]) -> Vec<u8> {
    [callee, tuple(arguments), b"R".into()].concat()
}

fn with_items(dictionary: Vec<u8>, items: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let items = items.iter().flat_map(|(key, value)| [text(key), value.clone()].concat());
    [dictionary, b"q\x01(".into(), items.collect(), b"u".into()].concat()
}

/// The arguments that every `_rebuild_tensor` begins with.
fn view((class, key, count): (&str, &str, u8), offset: u8, axes: &[[u8; 2]]) -> Vec<Vec<u8>> {
    let storage = [text("storage"), global("torch", class), text(key), text("cpu"), number(count)];
    let along = |nth: usize| tuple(&Vec::from_iter(axes.iter().map(|axis| number(axis[nth]))));
    vec![[tuple(&storage), b"Q".into()].concat(), number(offset), along(0), along(1)]
}

/// Each with whether its weights are under `nets.0`.
pub fn pickles() -> Vec<(bool, Vec<u8>)> {
    let (floats, none) = (("FloatStorage", "0", 40), b"N".to_vec());
    let util = |name| global("torch._utils", name);
    let ordered = |arguments: &[_]| call(global("collections", "OrderedDict"), arguments);
    let v2 = |view: Vec<_>| [view, vec![vec![0x89], ordered(&[])]].concat();
    let a = view(floats, 3, &[[2, 3], [3, 1], [4, 6]]);
    let b = view(floats, 0, &[[5, 8]]);
    let n = call(util("_rebuild_tensor"), &view(("LongStorage", "1", 1), 0, &[]));

    let parameter =
        call(util("_rebuild_parameter"), &[call(util("_rebuild_tensor_v2"), &v2(b.clone()))]);
    let plain = [
        ("a", call(util("_rebuild_tensor_v2"), &v2(a.clone()))),
        ("b", parameter),
        ("n", n.clone()),
    ];

    let retyped =
        call(util("_rebuild_tensor_v3"), &[v2(a), vec![global("torch", "float16")]].concat());
    let subclass = [util("_rebuild_tensor_v2"), none.clone(), tuple(&v2(b)), none.clone()];
    let subclass = call(global("torch._tensor", "_rebuild_from_type_v2"), &subclass);
    let pairs =
        [("a", retyped), ("tied", subclass), ("n", n)].map(|(key, it)| tuple(&[text(key), it]));

    let attributes = with_items(b"}".into(), &[("_parameters", none)]);
    let module = [text("nn"), text("ReLU"), b"\x93\x94)\x81".into(), attributes, b"b".into()];
    let state = with_items(ordered(&[]), &plain);
    let checkpoint = [
        ("nets", [b"]", &state[..], b"a"].concat()),
        ("ema", b"h\x01".into()),
        ("module", module.concat()),
        ("tags", b"\x8f(G\0\0\0\0\0\0\0\0J\xff\xff\xff\xffC\x01x\x90".into()),
    ];
    [
        (false, state),
        (false, ordered(&[tuple(&pairs)])),
        (true, with_items(b"}".into(), &checkpoint)),
    ]
    .map(|(has_key, body)| (has_key, [b"\x80\x04", &body[..], b"."].concat()))
    .into()
}
