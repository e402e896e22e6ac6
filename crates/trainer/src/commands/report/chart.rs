//! Line charts, as SVG.

use super::html::{COLOURS, number};

/// A longer series is drawn as the means of runs of its points.
const MAX_POINTS: usize = 400;
/// Where the ends of each axis are drawn.
const FRAME: [[f64; 2]; 2] = [[58.0, 345.0], [178.0, 8.0]];

/// Round values that cover `low..=high`, at least `least_step` apart.
fn ticks(low: f64, high: f64, least_step: f64) -> Vec<f64> {
    let span = if high - low > high.abs() * 1e-3 {
        high - low
    } else {
        high.abs().max(1e-9) * 0.5 + f64::from(high == 0.0)
    };
    let power = 10f64.powf((span / 5.0).log10().floor());
    let step = [1.0, 2.0, 5.0]
        .map(|factor| factor * power)
        .into_iter()
        .find(|step| span / step <= 5.0)
        .unwrap_or(10.0 * power)
        .max(least_step);
    let (first, last) = ((low / step).floor() as i64, (high / step).ceil() as i64);
    let margin = i64::from(first == last);
    (first - margin..=last + margin).map(|index| index as f64 * step).collect()
}

fn thinned(points: &[[f64; 2]]) -> Vec<[f64; 2]> {
    let mean = |run: &[[f64; 2]]| {
        [0, 1].map(|axis| {
            run.iter().map(|point| point[axis].clamp(-1e30, 1e30)).sum::<f64>() / run.len() as f64
        })
    };
    points.chunks(points.len().div_ceil(MAX_POINTS).max(1)).map(mean).collect()
}

/// One line of `[step, value]` points for each run. `None` if there are no points.
pub(super) fn chart(series: &[Vec<[f64; 2]>]) -> Option<String> {
    let series: Vec<_> = series.iter().map(|points| thinned(points)).collect();
    let extreme = |axis: usize, pick: fn(f64, f64) -> f64| {
        series.iter().flatten().map(|point| point[axis]).reduce(pick)
    };
    let marks = [
        ticks(0.0, extreme(0, f64::max)?.max(1.0), 1.0),
        ticks(extreme(1, f64::min)?, extreme(1, f64::max)?, 0.0),
    ];
    let place = |axis: usize, value: f64| {
        let ([from, to], marks) = (FRAME[axis], &marks[axis]);
        from + (to - from) * (value - marks[0]) / (marks[marks.len() - 1] - marks[0])
    };
    let short = |value: f64| match number(value) {
        text if text.contains('.') && !text.contains('e') => {
            text.trim_end_matches('0').trim_end_matches('.').to_owned()
        }
        text => text.replace("00e", "e"),
    };

    let ([left, right], mut svg) = (FRAME[0], String::from("<svg viewBox=\"0 0 360 200\" role=\"img\">"));
    for (value, y) in marks[1].iter().map(|value| (short(*value), place(1, *value))) {
        svg += &format!(
            "<path d=\"M{left} {y:.1}H{right}\"/><text x=\"52\" y=\"{:.1}\" text-anchor=\"end\">{value}</text>",
            y + 4.0
        );
    }
    for step in &marks[0] {
        svg += &format!(
            "<text x=\"{:.1}\" y=\"195\" text-anchor=\"middle\">{}</text>",
            place(0, *step),
            short(*step)
        );
    }
    for (index, points) in series.iter().enumerate() {
        let (colour, dashes) = (COLOURS[index % COLOURS.len()], 3 * (index / COLOURS.len()));
        let placed: Vec<_> = points.iter().map(|[step, value]| (place(0, *step), place(1, *value))).collect();
        let line: String = placed.iter().map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
        svg += &format!("<polyline points=\"{line}\" stroke=\"{colour}\" stroke-dasharray=\"{dashes}\"/>");
        if placed.len() <= 12 {
            svg.extend(
                placed.iter().map(|(x, y)| {
                    format!("<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"2.5\" fill=\"{colour}\"/>")
                }),
            );
        }
    }
    Some(svg + "</svg>")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ticks_are_few_and_cover_any_range() {
        assert_eq!(ticks(0.0, 30.0, 1.0), [0.0, 10.0, 20.0, 30.0]);
        for (low, high) in [
            (0.0, 0.0),
            (2e-4, 2e-4),
            (-3.0, -3.0),
            (1.0, 1.0 + 1e-12),
            (-1e30, 1e30),
            (0.61, 4.2),
            (-5.0, 0.0),
        ] {
            let marks = ticks(low, high, 0.0);
            assert!(
                (2..=8).contains(&marks.len()) && marks[0] <= low && high <= marks[marks.len() - 1],
                "{marks:?}"
            );
        }
    }
}
