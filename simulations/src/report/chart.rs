//! Charts, drawn as SVG by plotters.

use std::f64::consts::TAU;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use tower::BoxError;

const SIZE: (u32, u32) = (680, 380);
const LEGEND_WIDTH: u32 = 165;
const INK: RGBColor = RGBColor(29, 37, 48);
const GRID: RGBColor = RGBColor(226, 230, 236);
/// Okabe and Ito's palette, which colour-blind readers can tell apart, and two more.
const PALETTE: [RGBColor; 9] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(60, 60, 60),
    RGBColor(140, 86, 75),
    RGBColor(150, 150, 150),
];
/// Above this many providers, bars become too thin to read.
const MAX_BARS: usize = 24;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
/// A ring's label, and where each of its arcs ends, from 0 to 1, with its owner.
type Arcs = (String, Vec<(f64, usize)>);

pub struct Series {
    pub name: String,
    pub points: Vec<(f64, f64)>,
}

impl Series {
    pub fn named(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            points: Vec::new(),
        }
    }

    /// Values at 1, 2, 3 and so on.
    pub fn counted(name: &str, values: impl Iterator<Item = f64>) -> Self {
        Self {
            points: (1..).map(f64::from).zip(values).collect(),
            ..Self::named(name)
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scale {
    Linear,
    Log,
    /// Quantiles, with each further nine the same distance on.
    Nines,
}

impl Scale {
    fn place(self, value: f64) -> f64 {
        match self {
            Self::Linear => value,
            Self::Log => value.log10(),
            Self::Nines => -(1.0 - value).log10(),
        }
    }

    /// Round values from `low` to `high`, which are places, with their labels.
    fn ticks(self, low: f64, high: f64) -> Vec<(f64, String)> {
        let round = |count: usize| {
            (-6..12).flat_map(move |power| {
                [1.0, 2.0, 5.0]
                    .into_iter()
                    .take(count)
                    .map(move |digit| digit * 10_f64.powi(power))
            })
        };
        let values: Vec<f64> = match self {
            Self::Nines => vec![0.5, 0.9, 0.99, 0.999],
            Self::Log => round(if high - low > 2.5 { 1 } else { 3 }).collect(),
            Self::Linear => {
                let step = round(3)
                    .find(|step| (high - low) / step <= 7.0)
                    .unwrap_or(high);
                (0..=100).map(|count| f64::from(count) * step).collect()
            }
        };
        let label = |value: f64| {
            ((if self == Self::Nines {
                value * 100.0
            } else {
                value
            } * 1e6)
                .round()
                / 1e6)
                .to_string()
        };
        let ticks = values
            .into_iter()
            .map(|value| (self.place(value), label(value)));
        ticks
            .filter(|(place, _)| (low - 0.01..=high + 1e-9).contains(place))
            .collect()
    }
}

pub struct Chart {
    title: String,
    figure: Figure,
}

enum Figure {
    Plot {
        axes: [(String, Scale); 2],
        series: Vec<Series>,
        categories: Option<Vec<String>>,
    },
    Rings(Vec<Arcs>),
}

impl Chart {
    pub fn lines(title: String, axes: [(&str, Scale); 2], series: Vec<Series>) -> Self {
        let axes = axes.map(|(label, scale)| (label.to_owned(), scale));
        Self {
            title,
            figure: Figure::Plot {
                axes,
                series,
                categories: None,
            },
        }
    }

    pub fn bars(title: String, unit: &str, categories: Vec<String>, series: Vec<Series>) -> Self {
        let axes = ["", unit].map(|label| (label.to_owned(), Scale::Linear));
        Self {
            title,
            figure: Figure::Plot {
                axes,
                series,
                categories: Some(categories),
            },
        }
    }

    pub fn by_provider(title: String, series: Vec<Series>) -> Self {
        let providers = series.first().map_or(0, |first| first.points.len());
        let mut chart = Self::lines(
            title,
            [
                ("provider", Scale::Linear),
                ("share of the calls", Scale::Linear),
            ],
            series,
        );
        if let Figure::Plot { categories, .. } = &mut chart.figure {
            *categories = (providers <= MAX_BARS)
                .then(|| (1..=providers).map(|number| number.to_string()).collect());
        }
        chart
    }

    pub fn arcs(title: String, rings: Vec<Arcs>) -> Self {
        Self {
            title,
            figure: Figure::Rings(rings),
        }
    }

    pub fn svg(&self) -> Result<String, BoxError> {
        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        area.fill(&WHITE)?;
        area.draw_text(&self.title, &font(21), (14, 10))?;
        match &self.figure {
            Figure::Plot {
                axes,
                series,
                categories,
            } => plot(&area, axes, series, categories.as_deref())?,
            Figure::Rings(rings) => draw_rings(&area, rings)?,
        }
        area.present()?;
        drop(area);
        Ok(svg)
    }
}

fn font(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK)
}

fn colour(index: usize) -> RGBColor {
    PALETTE[index % PALETTE.len()]
}

fn plot(
    area: &Area<'_>,
    [x, y]: &[(String, Scale); 2],
    series: &[Series],
    categories: Option<&[String]>,
) -> Result<(), BoxError> {
    let placed = |series: &Series| -> Vec<(f64, f64)> {
        let points = series
            .points
            .iter()
            .map(|point| (x.1.place(point.0), y.1.place(point.1)));
        points
            .filter(|point| point.0.is_finite() && point.1.is_finite())
            .collect()
    };
    let all: Vec<_> = series.iter().flat_map(placed).collect();
    let span = |values: &mut dyn Iterator<Item = f64>, scale| {
        let (low, high) = values.fold((f64::MAX, f64::MIN), |(low, high), value| {
            (low.min(value), high.max(value))
        });
        let low = if scale == Scale::Linear || low > high {
            0.0
        } else {
            low
        };
        (low, if high > low { high } else { low + 1.0 })
    };
    let (mut across, up) = (
        span(&mut all.iter().map(|point| point.0), x.1),
        span(&mut all.iter().map(|point| point.1), y.1),
    );
    let mut x_ticks = x.1.ticks(across.0, across.1);
    if let Some(names) = categories {
        (across, x_ticks) = (
            (0.5, names.len() as f64 + 0.5),
            (1..).map(f64::from).zip(names.iter().cloned()).collect(),
        );
    }
    let (up, y_ticks) = ((up.0, up.1 + (up.1 - up.0) * 0.04), y.1.ticks(up.0, up.1));
    let mut builder = ChartBuilder::on(area);
    builder
        .margin_top(48)
        .margin_bottom(52)
        .margin_left(78)
        .margin_right(LEGEND_WIDTH);
    let mut chart = builder.build_cartesian_2d(across.0..across.1, up.0..up.1)?;
    let anchored = |horizontal, vertical| font(15).pos(Pos::new(horizontal, vertical));
    for (place, label) in y_ticks {
        chart.draw_series(LineSeries::new(
            [(across.0, place), (across.1, place)],
            GRID,
        ))?;
        let (left, height) = chart.backend_coord(&(across.0, place));
        area.draw_text(
            &label,
            &anchored(HPos::Right, VPos::Center),
            (left - 6, height),
        )?;
    }
    for (place, label) in x_ticks {
        let (middle, bottom) = chart.backend_coord(&(place.max(across.0), up.0));
        area.draw_text(
            &label,
            &anchored(HPos::Center, VPos::Top),
            (middle, bottom + 8),
        )?;
    }
    let centred = anchored(HPos::Center, VPos::Center);
    area.draw_text(
        &x.0,
        &centred,
        ((SIZE.0 - LEGEND_WIDTH + 78) as i32 / 2, SIZE.1 as i32 - 14),
    )?;
    area.draw_text(
        &y.0,
        &centred.transform(FontTransform::Rotate270),
        (18, SIZE.1 as i32 / 2),
    )?;
    let width = 0.8 / series.len() as f64;
    for (index, one) in series.iter().enumerate() {
        if categories.is_some() {
            let left = |middle: f64| middle - 0.4 + width * index as f64;
            let bar = |(middle, top)| {
                Rectangle::new(
                    [(left(middle), 0.0), (left(middle) + width, top)],
                    colour(index).filled(),
                )
            };
            chart.draw_series(placed(one).into_iter().map(bar))?;
        } else {
            let dots = if one.points.len() <= 12 { 3 } else { 0 };
            chart.draw_series(
                LineSeries::new(placed(one), colour(index).filled().stroke_width(2))
                    .point_size(dots),
            )?;
        }
        let (left, height) = ((SIZE.0 - LEGEND_WIDTH) as i32 + 12, 58 + 20 * index as i32);
        area.draw(&Rectangle::new(
            [(left, height - 5), (left + 11, height + 6)],
            colour(index).filled(),
        ))?;
        area.draw_text(
            &one.name,
            &anchored(HPos::Left, VPos::Center),
            (left + 17, height),
        )?;
    }
    Ok(())
}

fn draw_rings(area: &Area<'_>, rings: &[Arcs]) -> Result<(), BoxError> {
    let room = f64::from(SIZE.0) / rings.len() as f64;
    let (radius, centred) = (
        (room * 0.44).min(120.0),
        font(16).pos(Pos::new(HPos::Center, VPos::Center)),
    );
    for (number, (label, ends)) in rings.iter().enumerate() {
        let centre = (room * (number as f64 + 0.5), f64::from(SIZE.1) / 2.0);
        let at = |turn: f64, reach: f64| {
            (
                (centre.0 + reach * (turn * TAU).sin()) as i32,
                (centre.1 - reach * (turn * TAU).cos()) as i32,
            )
        };
        let (mut start, mut shares) = (ends.last().map_or(0.0, |(end, _)| end - 1.0), [0.0; 3]);
        for &(end, owner) in ends {
            let steps = ((end - start) * 90.0).ceil().max(1.0);
            let turns =
                (0..=steps as u32).map(|step| start + (end - start) * f64::from(step) / steps);
            let outline = turns
                .clone()
                .map(|turn| at(turn, radius))
                .chain(turns.rev().map(|turn| at(turn, radius * 0.66)));
            area.draw(&Polygon::new(
                outline.collect::<Vec<_>>(),
                colour(owner).filled(),
            ))?;
            shares[owner] += end - start;
            start = end;
        }
        let shares: Vec<_> = shares
            .iter()
            .filter(|share| **share > 0.0)
            .map(|share| format!("{:.0}%", share * 100.0))
            .collect();
        area.draw_text(label, &centred, at(0.0, 0.0))?;
        area.draw_text(&shares.join(" / "), &centred, at(0.5, radius + 24.0))?;
    }
    Ok(())
}
